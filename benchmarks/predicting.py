"""command=predict beside a plain batched loop, from launch to exit, on one and on ten times the photos.

python benchmarks/predicting.py DATA      (DATA holds hymenoptera/)
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import hardware, repeat_photos, spread, torchrun

MODEL = "resnet18.a1_in1k"


def plain_loop(folder):
    import timm
    import torch
    from torchvision.datasets import ImageFolder

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(MODEL, pretrained=True).eval().to(device)
    photos = ImageFolder(folder, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    paths = iter(path for path, _ in photos.samples)
    with open(f"{folder}.csv", "w", newline="") as file, torch.no_grad():
        for images, _ in torch.utils.data.DataLoader(photos, 32, num_workers=2):
            chances, numbers = model(images.to(device)).softmax(1).topk(5)
            csv.writer(file).writerows(
                [next(paths), *row] for row in zip(numbers.tolist(), chances.tolist(), strict=True)
            )


def measure(command):
    """Seconds, and the peak memory of its largest process."""
    started, job = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main(data):
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        for copies in (1, 10):
            folder = Path(scratch, str(copies))
            repeat_photos(data / "hymenoptera/val", folder, copies)
            job = ("-m", "trainer", "command=predict", "experiment=finetune", "train.precision=fp32")
            job += (f"input={folder}", f"output={folder}.csv")
            commands = {
                "plain loop": [sys.executable, __file__, "--plain", str(folder)],
                "ours, one process": [sys.executable, *job],
                "ours, 2 ranks": torchrun(2, *job),
            }
            rounds = [{name: measure(command) for name, command in commands.items()} for _ in range(3)]
            for name in commands:
                times, peaks = zip(*(results[name] for results in rounds), strict=True)
                count = len(list(folder.glob("*/*")))
                print(f"{count} photos in fp32, {name}: {spread(times, 1)} s, {max(peaks):.0f} MB", flush=True)


if __name__ == "__main__":
    plain_loop(sys.argv[2]) if sys.argv[1] == "--plain" else main(Path(sys.argv[1]))
