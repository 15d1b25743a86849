import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("harness")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(_MODEL_CACHE))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """`launch/test.sh -m gpu` runs the tests that are marked gpu, and the GPU half of those marked on_cpu_and_gpu."""
    import harness
    import torch

    monkeypatch.setattr(harness, "on_gpu", request.node.get_closest_marker("gpu") is not None)
    if harness.on_gpu and not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    return "gpu" if harness.on_gpu else "cpu"


_MODEL_CACHE = os.environ.get("HF_HOME", Path("~/.cache/huggingface").expanduser())
