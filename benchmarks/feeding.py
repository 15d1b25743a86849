"""Image jobs from JPEG files, beside the same job on batches that lie ready, and beside timm's loader. Needs a GPU.

python benchmarks/feeding.py DATA      (DATA holds hymenoptera/)

Each runs on one rank with default settings; ours also with only four cores.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import hardware, repeat_photos, run, torchrun

JOBS = {"resnet50": (256, 120), "resnet18": (32, 600)}  # batch size and steps
WARM_UP_STEPS = 20


def ready_batches(size=2048):
    """For data=custom: finished images that stay on the GPU."""
    return torch.utils.data.TensorDataset(torch.randn(size, 3, 224, 224), torch.arange(size) % 2)


def with_timms_loader(name, photos):
    import timm

    batch_size, steps = JOBS[name]
    dataset = timm.data.create_dataset("", photos, is_training=True)
    loader = timm.data.create_loader(
        dataset, 224, batch_size, is_training=True, num_workers=os.cpu_count() - 2, color_jitter=None
    )
    model = timm.create_model(name, num_classes=2).cuda().to(memory_format=torch.channels_last)
    optimizer, torch.backends.cudnn.benchmark = torch.optim.AdamW(model.parameters(), fused=True), True
    for step, (images, labels) in zip(range(steps), loader, strict=False):
        if step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            started = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images.to(memory_format=torch.channels_last)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    return batch_size * (steps - WARM_UP_STEPS) / (time.perf_counter() - started)


def ours(name, folder, data, cores=None):
    batch_size, steps = JOBS[name]
    job = ("experiment=finetune", "model.pretrained=false", f"model.name={name}", f"train.batch_size={batch_size}")
    length = ("train.epochs=1", f"train.steps_per_epoch={steps}", "log.every_steps=10", f"run.dir={folder}")
    limit = cores and (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores]))
    run(torchrun(1, "-m", "trainer", *job, *length, *data), cwd=Path(__file__).parent, preexec_fn=limit)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    speeds = [row["train/samples_per_second"] for row in rows if row["step"] > WARM_UP_STEPS + 10]
    return len(speeds) / sum(1 / speed for speed in speeds)


def main(data, scratch):
    print(hardware())
    repeat_photos(data / "hymenoptera/train", scratch / "photos", 140)
    files = (f"data.root={scratch}/photos", "data.val_fraction=0")
    ready = ("data=custom", "data.train._target_=feeding.ready_batches", "+model.num_classes=2")
    for name in JOBS:
        ceiling, timms = ours(name, scratch / f"{name}-ready", ready), with_timms_loader(name, str(scratch / "photos"))
        four, every = (ours(name, scratch / f"{name}-{cores}", files, cores) for cores in (4, None))
        print(f"{name}: {four:,.0f} images/s on four cores, {four / ceiling:.0%} of ready batches ({ceiling:,.0f})")
        print(f"{name}: {every:,.0f} on all cores, {every / timms:.2f} times timm's loader ({timms:,.0f})")


if __name__ == "__main__":
    if not torch.cuda.device_count():
        sys.exit("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
