import gc
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
import uncollected
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")
# Idle threads of torch's would spin, on the core that the test beside them needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or the datasets package would report each load
for name in ("KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"):  # in a pod, a stopped run has another exit code
    os.environ.pop(name, None)
os.environ["TRAINER_TERMINATION_LOG"] = os.devnull
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The libraries make millions of objects that stay, and the collector would go through them again and again.
gc.set_threshold(50_000)
pytest.register_assert_rewrite("harness")
# Some tests take their samples from a test module in another folder.
sys.path += sorted({str(path.parent) for path in Path(__file__).parent.rglob("test_*.py")})


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run tests/system, and the GPU half of all other tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With no choice of tests, run the quick ones. Start the longest first, so that no worker ends long after.

    One worker begins with the promises, which can fill two cores. The others meanwhile take the tests that wait.
    """
    has_chosen = config.option.markexpr or config.option.keyword or config.option.file_or_dir
    if not (config.option.all or has_chosen):
        slow = [item for item in items if _is_slow(item)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not _is_slow(item)]
    items.sort(key=lambda item: (not _is_slow(item), not _mostly_waits(item)))


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)  # on tiny models, more would only wait for the core of the test beside them
    uncollected.keep_all_that_exists()


def _is_slow(item):
    if item.get_closest_marker("quick"):
        return False
    return bool(item.get_closest_marker("gpu")) or _SYSTEM in item.path.parents


def _mostly_waits(item):
    return any(item.path.match(f"system/{pattern}") for pattern in _WAITING)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(_MODEL_CACHE))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """`launch/test.sh -m gpu` runs the tests that are marked gpu, and the GPU half of those marked on_cpu_and_gpu."""
    import harness

    marker = request.node.get_closest_marker("gpu")
    gpus = _gpus_for(marker.kwargs) if marker else None
    monkeypatch.setattr(harness, "gpus", gpus)
    if gpus == "simulated" and (reason := marker.kwargs.get("needs_hardware")):
        pytest.skip(f"needs a real GPU: {reason}")
    if gpus:
        request.node.user_properties.append(("gpus", gpus))
    return "gpu" if gpus else "cpu"


def _gpus_for(options):
    import torch

    return "real" if torch.cuda.device_count() and not options.get("simulated") else "simulated"


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    counts = Counter(dict(report.user_properties).get("gpus") for report in reports)
    if counts["real"] or counts["simulated"]:
        terminalreporter.write_line(
            f"GPU tests: {counts['real']} ran on hardware, and {counts['simulated']} on the simulated GPU"
        )


_SYSTEM = Path(__file__).parent / "system"
# These wait for time limits or retries. Together they should take no longer than the promises.
_WAITING = (
    *("watch/*", "checkpoint/*", "data/*", "report/*", "parallel/test_sockets.py", "training/test_resume.py"),
    *("gpu/test_gpu.py", "gpu/test_gpu_faults.py", "gpu/test_sharded_gpus.py"),
)
_MODEL_CACHE = os.environ.get("HF_HOME", Path("~/.cache/huggingface").expanduser())
