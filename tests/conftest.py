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


_MODEL_CACHE = os.environ.get("HF_HOME", Path("~/.cache/huggingface").expanduser())
