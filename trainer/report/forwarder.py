"""`python -m trainer.report.forwarder NAME RUN` sends a run's metrics.jsonl to a tracker, until stdin says to stop.

`NAME.json` in the run's folder holds the tracker's run id and how far it has got, so that each step is sent once.
"""

import math
import os
import posixpath
import re
import select
import sys
import time
import traceback
import uuid
from typing import Any

from trainer.report.metrics_file import read_rows
from trainer.storage.files import read_json, write_json
from trainer.storage.run_folder import RunFolder

Row = dict[str, Any]
_PERIOD_SECONDS = 3
_ROWS_AT_ONCE = 40


class Mlflow:
    """Sends a run's figures to MLflow."""

    def __init__(self, run_id: str | None, folder: RunFolder, config: Row) -> None:
        from mlflow import MlflowClient

        self._client = client = MlflowClient()
        known = filter(None, (os.environ.get("MLFLOW_RUN_ID"), run_id))
        if (run_id := next(filter(self._exists, known), None)) is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
            if name or not experiment:
                name = name or "ddp-trainer"
                found = client.get_experiment_by_name(name)
                experiment = found.experiment_id if found else client.create_experiment(name)
            run_id = client.create_run(experiment, run_name=folder.path.name).info.run_id
        self.id = str(run_id)
        self._config = config

    def _exists(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            exists = self._client.get_run(run_id).info.lifecycle_stage != "deleted"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            exists = False
        if not exists and run_id == os.environ.get("MLFLOW_RUN_ID"):
            raise LookupError(f"MLFLOW_RUN_ID={run_id} names no run. Correct or unset it.")
        return exists

    def begin(self) -> None:
        from mlflow.entities import Param, RunTag

        known = self._client.get_run(self.id).data.params
        values = {_plain(key): str(value)[:500] for key, value in self._config.items()}
        # A parameter can be set only once.
        changed = [RunTag(f"now.{key}", value) for key, value in values.items() if known.get(key, value) != value]
        self._client.log_batch(self.id, params=[Param(k, v) for k, v in values.items() if k not in known], tags=changed)
        self._client.update_run(self.id, "RUNNING")

    def send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_plain(tag), value, now, row["step"]) for row in rows for tag, value in row.items() if tag != "step"
        ]
        self._client.log_batch(self.id, metrics)

    def finish(self, summary: Row) -> None:
        self._client.log_dict(self.id, summary, "summary.json")
        self._client.set_terminated(
            self.id, {"finished": "FINISHED", "interrupted": "KILLED"}.get(summary["status"], "FAILED")
        )


def _plain(name: str) -> str:
    """MLflow takes only names that are short, normal paths, and refuses a whole batch for one that is not."""
    name = re.sub(r"[^\w\-. /]", "_", name)[:240]
    is_normal = posixpath.normpath(name) == name and not name.startswith(("/", "..")) and name != "."
    return name if is_normal else re.sub("[./]", "_", name) or "_"


class Wandb:
    """Sends a run's figures to Weights & Biases."""

    def __init__(self, run_id: str | None, folder: RunFolder, config: Row) -> None:
        self.id = os.environ.get("WANDB_RUN_ID") or run_id or uuid.uuid4().hex[:12]
        self._folder = folder
        self._config = config

    def begin(self) -> None:
        import wandb

        defaults: Any = {"project": "ddp-trainer", "name": self._folder.path.name, "dir": self._folder.logs}
        unset = {key: value for key, value in defaults.items() if not os.environ.get(f"WANDB_{key.upper()}")}
        self._run = wandb.init(id=self.id, resume="allow", **unset)
        self._run.config.update(self._config, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # wandb's own step accepts no more values once it has passed

    def send(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(row)

    def finish(self, summary: Row) -> None:
        self._run.summary.update({"summary": summary})
        self._run.finish(int(summary["status"] == "failed"))


class Forwarder:
    """Follows a run's files, and hands what is new to one tracker."""

    def __init__(self, name: str, folder: RunFolder) -> None:
        self._kind = {"mlflow": Mlflow, "wandb": Wandb}[name]
        self._folder = folder
        self._file = folder.path / f"{name}.json"
        self._config = read_json(folder.logs / f"{name}-config.json")
        self._sent: Row = {"id": None, "step": -1, "tags": [], **read_json(self._file)}
        self._tracker: Any = None

    def catch_up(self, is_last: bool) -> None:
        if self._tracker is None:
            tracker: Any = self._kind(self._sent["id"], self._folder, self._config)
            if tracker.id != self._sent["id"]:  # a run that is new to this folder gets all the steps
                self._note(id=tracker.id, step=-1, tags=[])
            tracker.begin()
            self._tracker = tracker
        rows = list(read_rows(self._folder.metrics))
        # The last line may yet be written again, with more in it.
        ready = [row for row in (rows if is_last else rows[:-1]) if row["step"] >= self._sent["step"]]
        for first in range(0, len(ready), _ROWS_AT_ONCE):
            part = ready[first : first + _ROWS_AT_ONCE]
            self._tracker.send([new for new in map(self._unsent, part) if len(new) > 1])
            self._note(step=part[-1]["step"], tags=list(part[-1]))
        if is_last:
            self._tracker.finish({"status": "failed", **read_json(self._folder.summary)})

    def reconnect(self) -> None:
        """After an error, look for MLflow's run again, as it may have been deleted."""
        if self._kind is Mlflow:
            self._tracker = None

    def _unsent(self, row: Row) -> Row:
        sent = set(self._sent["tags"]) - {"step"} if row["step"] == self._sent["step"] else set()
        return {tag: math.nan if value is None else value for tag, value in row.items() if tag not in sent}

    def _note(self, **facts: Any) -> None:
        self._sent.update(facts)
        write_json(self._file, self._sent)


def main(name: str, folder: str) -> int:
    forwarder = Forwarder(name, RunFolder(folder))
    pause = 0.0
    while True:
        is_last = bool(select.select([sys.stdin], [], [], pause)[0])
        started = time.process_time()
        try:
            forwarder.catch_up(is_last)
        except Exception:
            traceback.print_exc()
            forwarder.reconnect()
            if is_last:
                return 1
        if is_last:
            return 0
        pause = min(max(_PERIOD_SECONDS, 50 * (time.process_time() - started)), 30)  # a long file takes long to read


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
