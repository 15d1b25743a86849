"""Two nodes, each in a network namespace that the test makes, with no file system in common."""

import json
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from harness import (
    CUSTOM,
    ROOT,
    Job,
    assert_same_weights,
    failure,
    solo,
    step_reached,
    summary,
    torchrun_command,
)

ADDRESSES = ("10.77.0.1", "10.77.0.2")
SETTINGS = (*CUSTOM, "train.invariant=true", "+model.dropout=0.2", "train.epochs=12")


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=20)


@pytest.fixture
def namespaces():
    names = [f"trainer-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs root and iproute2")
        ip(
            "link",
            "add",
            "wire",
            "netns",
            names[0],
            "type",
            "veth",
            "peer",
            "name",
            "wire",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def on_node(namespaces, node, command, **env):
    Path(f"node{node}").mkdir(exist_ok=True)
    # With no name server in reach, each look-up that torch makes should fail at once.
    env = {"GLOO_SOCKET_IFNAME": "wire", "RES_OPTIONS": "attempts:0", **env}
    return Job(["ip", "netns", "exec", namespaces[node], *command], env=env, cwd=f"node{node}")


def test_a_run_that_only_the_first_node_has_continues_and_a_remote_hang_is_named(namespaces):
    hang = ("model._target_=planted.Faulty", "+model.fault=sleep", "+model.place=forward", "+model.culprit=1")
    solo(*SETTINGS, *hang, "+model.step=9", "train.max_steps=7", "run.dir=node0/a").ok()

    def command(node):
        flags = ("--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}")
        return torchrun_command(1, "run.dir=a", "train.max_steps=null", "model.step=12", "watch.timeout=4", flags=flags)

    with on_node(namespaces, 0, command(0)) as first, on_node(namespaces, 1, command(1)) as second:
        results = first.finish(), second.finish()
    assert "continuing from step 7" in results[0].output and not Path("node1/a/checkpoints").exists()
    assert all(result.code != 0 and "rank 1 makes no progress" in result.output for result in results)
    found = failure("node0/a")
    assert (found["rank"], found["phase"]) == (1, "forward") and "planted.py" in found["where"]


def test_a_sharded_run_is_refused_at_its_start_if_a_node_does_not_see_its_folder(namespaces):
    def command(node):
        flags = ("--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}")
        return torchrun_command(1, *CUSTOM, "distributed.strategy=fsdp", "run.dir=a", flags=flags)

    Path("node0").mkdir()
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none ../node0 && exec "$@"', "sh"]
    with on_node(namespaces, 0, command(0)) as first, on_node(namespaces, 1, [*hiding, *command(1)]) as second:
        results = first.finish(), second.finish()
    assert all(result.code != 0 for result in results) and not Path("node0/a/checkpoints").exists()
    assert "error: rank 1 does not see rank 0's run.dir" in results[0].output


def test_a_lost_node_gets_a_verdict_and_rejoins_when_it_comes_back(namespaces):
    solo(*SETTINGS, "train.epochs=40", "run.dir=alone").ok()
    # The launch script is given an environment that is ready, so that it installs nothing.
    venv = Path("venv").absolute()
    (venv / "bin").mkdir(parents=True)
    (venv / "bin/python").write_text(f'#!/bin/sh\n[ "$2" = pip ] || exec "{sys.executable}" "$@"\n')
    (venv / "bin/python").chmod(0o755)
    overrides = (*SETTINGS, "train.epochs=40", "watch.timeout=4", "devices=cpu", "run.dir=it's [a] run")
    overrides += ("model._target_=planted.Hurrying",)

    def node(number):
        """Its own name leads to loopback, as on Debian, and it is told neither its address nor its interface."""
        timing = "keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=6,read_timeout=20"
        command = [ROOT / "launch/nodes.sh", ADDRESSES[0], "1:2", *overrides]
        env = {"RDZV_CONF": timing, "GLOO_SOCKET_IFNAME": None, "NPROC": 1, "TRAINER_VENV": venv}
        return on_node(
            namespaces, number, ["unshare", "--uts", "sh", "-c", 'hostname localhost; exec "$@"', "sh", *command], **env
        )

    folder = Path("node0/it's [a] run")
    with node(1) as second:
        second.wait_for(lambda: "waiting for" in second.output)
        with node(0) as first:
            first.wait_for(lambda: step_reached(folder) >= 7)
            assert summary(folder)["world_size"] == 2
            ip("-n", namespaces[1], "link", "set", "wire", "down")
            second.wait_for(lambda: "verdict" in second.output, 30)
            second.__exit__()
            first.wait_for(lambda: summary(folder)["world_size"] == 1)
            ip("-n", namespaces[1], "link", "set", "wire", "up")
            with node(1) as again:
                first.wait_for(lambda: summary(folder)["world_size"] == 2)
                Path("hurry").touch()
                first.finish().ok()
                again.finish().ok()
    verdict = json.loads((folder / "logs/failure-1.json").read_text())
    assert (verdict["kind"], verdict["rank"]) == ("lost_node", 1)
    assert (summary(folder)["status"], summary(folder)["world_size"]) == ("finished", 2)
    assert_same_weights("alone", folder)


@pytest.fixture
def two_nodes(namespaces):
    """In the middle of training, in a folder that both see."""
    overrides = (*SETTINGS, "+model.delay=0.1", "watch.timeout=4", f"run.dir={Path('a').absolute()}")
    with ExitStack() as cleanup:
        jobs = []
        for node in range(2):
            flags = ("--nnodes=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}")
            jobs.append(cleanup.enter_context(on_node(namespaces, node, torchrun_command(1, *overrides, flags=flags))))
        jobs[0].wait_for(lambda: step_reached("a") >= 15)
        yield jobs


def monitor_of(job):
    return next(process for process in job.processes() if "trainer.watch.monitor" in process.cmdline())


def test_a_cut_off_nodes_late_verdict_does_not_mark_the_run_that_went_on(namespaces, two_nodes):
    first, second = two_nodes
    late = monitor_of(second)
    late.suspend()
    ip("-n", namespaces[1], "link", "set", "wire", "down")
    assert first.finish().code != 0 and failure("a")["rank"] == 1
    solo("run.dir=a", "model.delay=0").ok()
    late.resume()
    assert "rank 0 can no longer be reached" in second.finish().output
    assert summary("a")["status"] == "finished" and not Path("a/failure.json").exists()


def test_when_the_first_node_dies_whole_another_writes_the_verdict(two_nodes):
    first, second = two_nodes
    processes = first.processes()
    for action in (psutil.Process.suspend, psutil.Process.kill):  # as in a power cut, none sees another go
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                action(process)
    assert second.finish().code != 0
    assert (failure("a")["kind"], summary("a")["status"]) == ("lost_node", "failed")
