"""hf:// names, against a stand-in for the hub. Its address is read at import, so the jobs have fresh processes."""

import json
import sys
from pathlib import Path

import data_sets
import hub_models
import yaml
from harness import ForkedJob, assert_same_weights, run, summary, torchrun_command
from inprocess import here
from stand_in_hub import NAME, StandInHub

JOB = ["experiment=text_classifier", "model.name=bert", "data.input=text", "data.target=label", "data.subset=topics"]
JOB += ["train.epochs=2", "train.batch_size=16", "train.invariant=true"]
NAMED = f"data.train=hf://datasets/{NAME}"


def test_a_run_fetches_its_commit_once_keeps_it_and_goes_on_with_no_network():
    hub_models.bert()
    here(*JOB, f"data.train={data_sets.write('first')}", "run.dir=local")

    def launch(ranks, env, *jobs):
        Path("jobs.json").write_text(json.dumps(jobs))
        with ForkedJob(torchrun_command(ranks, module="inprocess"), env={**env, "FRESH_RANKS": 1}) as job:
            job.finish().ok()

    with StandInHub() as hub:
        first = hub.commit("first")
        env = hub.environment("home")
        launch(2, env, [*JOB, NAMED, "train.max_steps=3", "run.dir=a"])
        parts = ["test-0", "train-0", "train-1", "validation-0"]
        assert sorted(name for name in hub.downloads if name != "README.md") == [f"{part}.parquet" for part in parts]
        second = hub.commit(data_sets.write("second", size=50, seed=9))
        launch(1, env, [*JOB, NAMED, "train.max_steps=6", "run.dir=a"], [*JOB, NAMED, "train.max_steps=1", "run.dir=b"])
    for folder, commit in (("a", first), ("b", second)):
        assert yaml.safe_load(Path(folder, "config.yaml").read_text())["data"]["train"].endswith(f"{NAME}@{commit}")
    run([sys.executable, "-m", "trainer", *JOB, NAMED, "train.max_steps=null", "run.dir=a"], env=env).ok()
    assert_same_weights("a", "local")
    assert summary("a")["val"] == summary("local")["val"] and summary("a")["val"]["count"] == 37
