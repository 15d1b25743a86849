"""launch/kubernetes.yaml: its schema, and its command with its variables as two pods on loopback."""

import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from bucket import Bucket
from harness import CUSTOM, ROOT, ForkedJob, assert_same_state, in_turn, solo, step_reached, summary

DOCUMENTS = [part for file in sorted(ROOT.glob("launch/*.yaml")) for part in yaml.safe_load_all(file.read_text())]
CLAIM, SERVICE, JOB = DOCUMENTS
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
VARIABLES = {entry["name"]: entry.get("value") for entry in CONTAINER["env"]}
SETTINGS = (*CUSTOM, "model._target_=planted.Hurrying", "train.epochs=30", "log.every_steps=1")


@pytest.mark.parametrize("version", ["1.31", "1.33"])
def test_the_manifest_passes_the_schema_and_its_names_agree(version):
    for document in DOCUMENTS:
        kubernetes_validate.validate(document, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**JOB, "spec": {**JOB["spec"], "backofLimit": 1}}, version, strict=True)
    assert VARIABLES["PET_MASTER_ADDR"] == f"{JOB['metadata']['name']}-0.{SERVICE['metadata']['name']}"
    assert POD["subdomain"] == SERVICE["metadata"]["name"]
    assert int(VARIABLES["PET_NNODES"]) == JOB["spec"]["completions"] == JOB["spec"]["parallelism"]


def fate(result):
    """What the Job's rules make of a pod's exit code."""
    rules = [rule for rule in JOB["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = [rule["action"] for rule in rules if result.code in rule["onExitCodes"]["values"]]
    return actions[0] if actions else "Count" if result.code else "Succeeded"


def message(index):
    return Path(f"message-{index}").read_text()


@contextmanager
def pods(*overrides):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        started = []
        for index in range(2):
            Path(f"message-{index}").write_text("")
            env = VARIABLES | {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port, "PET_NPROC_PER_NODE": 1}
            env |= {"PET_NODE_RANK": index, "JOB_COMPLETION_INDEX": index, "HOME": Path.cwd()}
            env |= {"TRAINER_TERMINATION_LOG": Path(f"message-{index}").absolute(), "GLOO_SOCKET_IFNAME": "lo"}
            command = [*CONTAINER["command"][1:], *overrides, "distributed.probe_timeout=0", "run.dir=a"]
            started.append(stack.enter_context(ForkedJob(command, env=env)))
        yield started


def to_the_end(*overrides):
    with pods(*overrides) as both:
        return [pod.finish() for pod in both]


def test_an_eviction_and_the_time_limit_restart_both_pods_and_the_run_then_finishes(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir("work")
    with pods(*SETTINGS) as both:
        both[0].wait_for(lambda: step_reached("a") >= 2)
        both[1].process.terminate()
        results = [pod.finish() for pod in both]
    assert list(map(fate, results)) == ["Ignore"] * 2, results
    assert summary("a")["status"] == "interrupted" and all("unfinished" in message(index) for index in range(2))
    results = to_the_end(*SETTINGS, "train.max_minutes=0.01")
    assert list(map(fate, results)) == ["Ignore"] * 2, results
    Path("../hurry").touch()
    results = to_the_end(*SETTINGS, "train.max_minutes=null")
    assert list(map(fate, results)) == ["Succeeded"] * 2, results
    in_turn(2, [*SETTINGS, "run.dir=unbroken"]).ok()
    assert_same_state("a", "unbroken")


def test_a_mistake_fails_the_job_and_a_crash_counts_and_leaves_its_verdict():
    results = to_the_end(*CUSTOM, "train.epoch=3")
    assert list(map(fate, results)) == ["FailJob"] * 2 and "train.epochs" in message(0), results
    with Bucket() as bucket:
        bucket.is_down = True
        result = solo(*CUSTOM, f"run.mirror={bucket.url}/a", env={**bucket.environment, "JOB_COMPLETION_INDEX": 0})
    assert fate(result) == "Count" and "cannot reach" in result.output
    crash = ("model._target_=planted.Faulty", "+model.fault=raise", "+model.place=forward", "+model.culprit=1")
    results = to_the_end(*CUSTOM, *crash)
    assert list(map(fate, results)) == ["Count"] * 2, results
    assert all("rank 1" in message(index) and "planted.py" in message(index) for index in range(2))
