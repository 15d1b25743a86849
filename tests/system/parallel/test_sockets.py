"""What a job listens on, and what it does with the bytes that arrive."""

import ipaddress
import json
import os
import pickle
import signal
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from small_fits import fit, net, points

from trainer.errors import UserError
from trainer.launcher import Launch
from trainer.parallel.sealing import job_key, seal, unseal
from trainer.protocols import DataInfo
from trainer.runtime import torchrun


class Listening:
    def after_step(self, run):
        own = psutil.Process()
        sockets = [each for process in (own, own.parent(), *own.children()) for each in process.net_connections()]
        Path(f"listening-{run.rank}").write_text(json.dumps([s.laddr.ip for s in sockets if s.status == "LISTEN"]))
        if run.step == 2:
            Path("slow").touch()
            time.sleep(2)


def test_ranks_that_fit_starts_listen_on_loopback_and_save_at_ctrl_c():
    def interrupt():
        deadline = time.monotonic() + 120
        while not Path("slow").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        run = fit(net(), "distributed.probe_timeout=0", train=points() * 250, hooks=[Listening()], ranks=2)
    finally:
        signal.signal(signal.SIGINT, before)
    addresses = [address for rank in (0, 1) for address in json.loads(Path(f"listening-{rank}").read_text())]
    assert len(addresses) >= 4 and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert run.summary["status"] == "interrupted" and Path("a/checkpoints/last.pt").exists()


def test_only_a_signal_makes_the_launcher_wait_for_a_save():
    from torch.distributed.elastic.multiprocessing.api import SignalException

    waits = []
    close = torchrun._patient(lambda context, number, timeout: waits.append(timeout))
    close(None)
    try:
        raise SignalException("stop", signal.SIGTERM)
    except SignalException:
        close(None, signal.SIGTERM)
    assert waits == [30, 3600]


class Touching:
    def __reduce__(self):
        return os.mkdir, ("touched",)


class InATensor:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Touching()),)


@pytest.mark.parametrize("value", [Touching(), InATensor()])
def test_a_pickle_with_another_key_runs_nothing(value):
    with pytest.raises((UserError, pickle.UnpicklingError)):
        unseal(seal([value], b"another key"), b"the key")
    assert not Path("touched").exists()
    unseal(seal([Touching()], b"the key"), b"the key")
    assert Path("touched").exists()


def test_plain_data_needs_no_common_key_and_other_objects_name_the_remedy():
    plain = [Counter("aab"), defaultdict(float, a=1.0), {1}, Path("a"), torch.int8, DataInfo(["a"]), np.float32(2)]
    *arrived, tensor, array = unseal(seal([*plain, torch.arange(3), np.eye(2)], b"one"), b"two")
    assert arrived == plain and tensor.tolist() == [0, 1, 2] and array.trace() == 2
    with pytest.raises(UserError, match="TRAINER_JOB_KEY"):
        unseal(seal(SimpleNamespace(), b"one"), b"two")


def test_nodes_share_a_key_through_their_home_or_a_variable(monkeypatch):
    node = Launch(world_size=2, local_size=1, distributed=True)
    first = job_key(node, "attempt")
    assert job_key(node, "attempt") == first != job_key(node, "next attempt")
    assert Path(".state/ddp-trainer/job-key").stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("other home"))
    assert job_key(node, "attempt") != first
    monkeypatch.setenv("TRAINER_JOB_KEY", "made up")
    given = job_key(node, "attempt")
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("third home"))
    assert job_key(node, "attempt") == given
