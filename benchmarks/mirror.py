"""What run.mirror costs training, with moto's S3 server on loopback (the test extra has it).

python benchmarks/mirror.py DATA [--saves 6]      (DATA holds hymenoptera/)

Two runs differ by more than the cost. So the steps after each save are compared with those just before it.
"""

import argparse
import itertools
import json
import logging
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import HERE, hardware, repeat_photos, spread, torchrun

PERIOD = 24  # steps between two saves. An upload is over within half of them
DEFAULT_SECONDS = 600


def start_bucket():
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ |= {
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up-too",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]).create_bucket(Bucket="runs")
    return server


class StepEnds:
    """A hook that writes when each step has ended."""

    def __init__(self):
        self.times = []

    def after_step(self, run):
        self.times.append(time.perf_counter())
        if run.rank == 0:
            Path("ends.json").write_text(json.dumps(self.times))


def timed_job(folder, overrides):
    """Return the seconds lost at each save, and the share of a core that the mirror's process takes between saves."""
    folder.mkdir()
    command = torchrun(2, "-m", "trainer", "run.dir=run", "+hooks.ends._target_=mirror.StepEnds", *overrides)
    used = []
    with open(folder / "log", "w") as log:
        job = subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(HERE)}, stdout=log, stderr=log)
        while job.poll() is None:
            with suppress(psutil.Error, OSError):
                for process in psutil.Process(job.pid).children(recursive=True):
                    if "trainer.mirror.process" in process.cmdline():
                        used.append(int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9)
            time.sleep(1)
    if job.returncode:
        raise SystemExit((folder / "log").read_text())
    ends = json.loads((folder / "ends.json").read_text())
    half = PERIOD // 2
    saves = range(PERIOD - 1, len(ends) - half, PERIOD)
    lost = [(ends[at + half] - ends[at]) - (ends[at] - ends[at - half]) for at in saves]
    return lost, statistics.median([after - before for before, after in itertools.pairwise(used)] or [0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--saves", type=int, default=6)
    options = parser.parse_args()
    print(hardware())
    server = start_bucket()
    steps = options.saves * PERIOD + PERIOD // 2
    with tempfile.TemporaryDirectory(dir=".") as name:
        scratch = Path(name).resolve()
        repeat_photos(options.data / "hymenoptera/train", scratch / "photos", steps // 7 + 1)
        job = ["experiment=finetune", "model.pretrained=false", f"data.root={scratch}/photos", "data.val_fraction=0"]
        job += ["train.batch_size=32", f"train.max_steps={steps}", f"checkpoint.every_steps={PERIOD}"]
        plain, _ = timed_job(scratch / "plain", job)
        mirrored, idle_share = timed_job(scratch / "mirrored", [*job, "run.mirror=s3://runs/a"])
        size = (scratch / "plain/run/checkpoints/last.pt").stat().st_size
    server.stop()
    print(f"seconds lost at a save of {size / 2**20:.0f} MB: {spread(plain, 2)}, mirrored {spread(mirrored, 2)}")
    print(f"between saves, the mirror's process takes {idle_share:.2%} of a core")
    cost = statistics.median(mirrored) - statistics.median(plain)
    print(f"with a save every {DEFAULT_SECONDS} s, the mirror costs {cost / DEFAULT_SECONDS + idle_share:.2%}")


if __name__ == "__main__":
    main()
