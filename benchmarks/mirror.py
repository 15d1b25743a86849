"""What run.mirror costs a job that saves often, with moto's S3 server on loopback (the test extra has it).

python benchmarks/mirror.py DATA [--steps 120] [--rounds 3] [--save-seconds 60]      (DATA holds hymenoptera/)
"""

import argparse
import logging
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import boto3
import psutil
from common import HERE, hardware, repeat_photos, spread, torchrun
from moto.server import ThreadedMotoServer


def start_bucket():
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


def timed_job(folder, overrides):
    """Return the samples a second, with the saves, and the CPU seconds of the mirror's process."""
    folder.mkdir()
    clock = ["+hooks.clock._target_=common.Clock", "+hooks.clock.batch=32", "+hooks.clock.untimed_steps=3"]
    command = torchrun(2, "-m", "trainer", "run.dir=run", "train.batch_size=32", *clock, *overrides)
    mirror_seconds = {}
    with open(folder / "log", "w") as log:
        job = subprocess.Popen(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(HERE)}, stdout=log, stderr=log)
        while job.poll() is None:
            with suppress(psutil.Error):
                for process in psutil.Process(job.pid).children(recursive=True):
                    if "trainer.mirror.process" in process.cmdline():
                        mirror_seconds[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(1)
    if job.returncode:
        raise SystemExit((folder / "log").read_text())
    return float((folder / "speed.json").read_text()), sum(mirror_seconds.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save-seconds", type=int, default=60)
    options = parser.parse_args()
    print(hardware())
    server = start_bucket()
    speeds = {"plain": [], "mirrored": []}
    cpu_shares = []
    with tempfile.TemporaryDirectory(dir=".") as name:
        scratch = Path(name).resolve()
        repeat_photos(options.data / "hymenoptera/train", scratch / "photos", options.steps // 7 + 1)
        job = ["experiment=finetune", "model.pretrained=false", f"data.root={scratch}/photos", "data.val_fraction=0"]
        job += [f"train.max_steps={options.steps}", f"checkpoint.every_seconds={options.save_seconds}"]
        for number in range(options.rounds):
            for kind in sorted(speeds, reverse=bool(number % 2)):
                mirror = [f"run.mirror=s3://runs/{number}"] * (kind == "mirrored")
                speed, cpu_seconds = timed_job(scratch / f"{kind}-{number}", job + mirror)
                speeds[kind].append(speed)
                if mirror:
                    cpu_shares.append(100 * cpu_seconds / (32 * options.steps / speed) / os.cpu_count())
        size = (scratch / "plain-0/run/checkpoints/last.pt").stat().st_size
    server.stop()
    cost = statistics.median(speeds["plain"]) / statistics.median(speeds["mirrored"]) - 1
    print(f"ResNet-18, {size / 2**20:.0f} MB every {options.save_seconds} s")
    print(f"samples/s: {spread(speeds['plain'], 2)}, mirrored {spread(speeds['mirrored'], 2)}: {cost:.1%} more time")
    print(f"the mirror's process, with its start and its last upload: {spread(cpu_shares, 2)}% of the cores' time")


if __name__ == "__main__":
    main()
