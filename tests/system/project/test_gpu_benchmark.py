"""benchmarks/gpu.py, at a tiny size. Its figures mean nothing here."""

import json
import sys
from pathlib import Path

from harness import ROOT, Job, on_simulated_gpu


def benchmark(*words, **env):
    with Job([sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", *words], env=env) as job:
        return job.finish(900), json.loads(Path("gpu.json").read_text())


@on_simulated_gpu
def test_every_part_runs_also_after_one_that_fails():
    result, found = benchmark("doctor", "lora-8b", SIMULATED_FAULT="late-replay")
    assert result.code == 1 and [part["status"] for part in found.values()] == ["failed", "passed"], result.output
    assert any(check["status"] == "fail" for check in found["doctor"]["checks"])
    result, found = benchmark("tests", "full-1b", "mnist", "lstm", "resnet")
    assert result.code == 0 and len(found) == 7 and all(part["simulated"] for part in found.values()), result.output
    assert found["tests"]["passed"] == 1
    assert all(
        found[name]["ours_over_plain"] > 0 and found[name]["ours"]["tuned_step"]["used"]
        for name in ("lora-8b", "full-1b")
    )
    assert all(found[name]["ours_over_best_peer"] > 0 for name in ("mnist", "lstm", "resnet"))
