"""Starts torchrun for `ranks=N` and sends it the caller's objects by pickle."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trainer import kubernetes
from trainer.errors import JobError, UserError, first_line
from trainer.given import Given
from trainer.storage.files import read_json, to_json
from trainer.storage.run_folder import RunFolder

# The ranks leave these files beside the pickle.
MISTAKE = "mistake"
RESULTS = "results.json"


def launch(
    module: str, ranks: int, words: list[str], objects: dict[str, Any], folder: RunFolder | None = None
) -> dict[str, Any]:
    """Each rank runs `module`, with the pickle's path, the keys of its objects, and the words as arguments.

    A job that trains names its `folder`. Any other hands over its results, and they are returned.
    """
    import cloudpickle  # unlike pickle, it sends classes that a notebook or a script defines

    with tempfile.TemporaryDirectory(prefix="ddp-trainer-") as scratch:
        parcel = Path(scratch, "objects")
        mistake_file = Path(scratch, MISTAKE)
        try:
            with open(parcel, "wb") as file:
                cloudpickle.dump(objects, file)
        except Exception as error:
            raise UserError(
                f"the objects cannot be sent to other ranks ({first_line(error)}). Use torchrun and a script."
            ) from None
        launcher = [sys.executable, "-m", "trainer.runtime.torchrun", "--standalone"]
        command = [*launcher, f"--nproc_per_node={ranks}", "-m", "--", module, str(parcel), json.dumps([*objects])]
        command += words
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONUNBUFFERED": "1"}
        for name in kubernetes.VARIABLES:  # the caller goes on, and decides how the pod ends
            env.pop(name, None)
        status, stopped = _relay(command, env, mistake_file)
        mistake = mistake_file.read_text("utf-8") if status and mistake_file.exists() else None
        results = read_json(Path(scratch, RESULTS))
    if mistake:
        raise UserError(mistake)
    if stopped and not (folder and folder.step_files()):
        raise KeyboardInterrupt
    if status and not stopped and not results:  # verify fails with results
        verdict = read_json(folder.failure) if folder else None
        verdict = verdict or {"kind": "exception", "message": "the ranks failed; see their output"}
        raise JobError(verdict["kind"], verdict["message"], verdict.get("advice", ""), verdict.get("rank"))
    return results


def hand_over(results: dict[str, Any], given: Given, rank: int) -> None:
    """Leave a command's results for the `launch` that has started this rank, if one has."""
    if given.parcel and rank == 0:
        given.parcel.with_name(RESULTS).write_text(to_json(results), "utf-8")


def _relay(command: list[str], env: dict[str, str], mistake_file: Path) -> tuple[int, bool]:
    """Run the command, echoing to sys.stdout for notebooks. Return its status, and whether Ctrl-C came."""
    from trainer.watch.client import die_with_parent

    is_refused = stopped = False
    options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=die_with_parent, **options) as job:
        while True:
            try:
                for line in job.stdout or ():
                    is_refused = is_refused or (line.startswith("error: ") and mistake_file.exists())
                    if not (is_refused or stopped):  # torchrun's own report follows those, and says nothing more
                        sys.stdout.write(line)
                return job.wait(), stopped
            except KeyboardInterrupt:
                job.send_signal(signal.SIGINT)
                stopped = True
