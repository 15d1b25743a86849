"""MLflow and W&B, read back with their own clients."""

import json
import socket
import sys
from pathlib import Path

from harness import CUSTOM, metrics, run, solo, summary


def wandb_histories(env):
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "train/loss,step"]
    return [
        json.loads(run([*command, path], env=env).ok().output) for path in sorted(Path("a/logs/wandb").glob("offline*"))
    ]


def test_a_stopped_and_resumed_run_is_one_run_with_each_step_once():
    from mlflow import MlflowClient

    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{Path.cwd()}/mlflow.db", "WANDB_MODE": "offline"}
    env |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    solo(*CUSTOM, "log.to=[mlflow,wandb]", "train.max_steps=4", "run.dir=a", env=env).ok()
    solo("run.dir=a", "train.max_steps=null", env=env).ok()
    expected = [(row["step"], row["train/loss"]) for row in metrics("a")]
    assert [step for step, _ in expected] == list(range(1, 11))
    client = MlflowClient(env["MLFLOW_TRACKING_URI"])
    (sent,) = client.search_runs([client.get_experiment_by_name("ddp-trainer").experiment_id])
    assert (
        sorted((each.step, each.value) for each in client.get_metric_history(sent.info.run_id, "train/loss"))
        == expected
    )
    assert (sent.info.status, sent.data.params["train.batch_size"]) == ("FINISHED", "16")
    assert sent.data.metrics["val/accuracy"] == summary("a")["val"]["accuracy"]
    before, after = wandb_histories(env)
    assert before["run_id"] == after["run_id"]
    assert [(row["step"], row["train/loss"]) for row in before["rows"] + after["rows"]] == expected


def test_a_tracker_that_never_answers_does_not_stop_training(monkeypatch):
    from trainer.report import trackers
    from trainer.storage.run_folder import RunFolder

    solo(*CUSTOM, "run.dir=a").ok()
    monkeypatch.setattr(trackers, "_LAST_SECONDS", 4)
    warnings = []
    monkeypatch.setattr(trackers.log, "warning", lambda text, *values: warnings.append(text % values))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        trackers.Trackers(["mlflow"], RunFolder("a"), {}).finish(lambda: None)
    assert "mlflow has not got everything" in warnings[0]


def test_mlflows_variables_hold_and_neither_an_odd_tag_nor_a_deleted_run_loses_steps(monkeypatch):
    from mlflow import MlflowClient

    from trainer.report.forwarder import Forwarder, Wandb
    from trainer.storage.run_folder import RunFolder

    def arrived():
        Forwarder("mlflow", RunFolder("a")).catch_up(is_last=True)
        return client.get_run(json.loads(Path("a/mlflow.json").read_text())["id"])

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    Path("a").mkdir()
    Path("a/metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 2.0, "recall//": 3.0, "../" * 99: 4.0}) + "\n")
    client = MlflowClient()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", team := client.create_experiment("team"))
    first = arrived()
    assert first.info.experiment_id == team and sorted(first.data.metrics.values()) == [2, 3, 4]
    client.delete_run(first.info.run_id)
    assert arrived().info.run_id != first.info.run_id and arrived().data.metrics == first.data.metrics
    monkeypatch.setenv("MLFLOW_RUN_ID", prepared := client.create_run(team).info.run_id)
    assert arrived().info.run_id == prepared and arrived().data.metrics == first.data.metrics
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    assert Wandb(None, RunFolder("a"), {}).id == "mine"
