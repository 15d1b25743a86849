"""`python -m trainer.cli.ranks [overrides]` prints how many ranks the launch scripts should start here."""

import sys

import psutil

from trainer.config.jobs import local_jobs, named_folder
from trainer.config.overrides import parse
from trainer.errors import UserError

_MOST_CPU_RANKS = 2  # more ranks mean more all-reduce; the other cores go to each rank's threads


def count_ranks(argv: list[str]) -> int:
    devices = "auto"
    try:
        arguments = parse(argv)
        if arguments.for_hydra or arguments.show:
            return 1
        devices = local_jobs(arguments, named_folder(arguments, arguments.jobs()[0][1]))[0].config.devices
    except UserError:
        pass  # the job itself will say what is wrong
    if isinstance(devices, list):
        return len(devices)
    if devices == "auto":
        import torch

        if gpus := torch.cuda.device_count():
            return gpus
    process = psutil.Process()
    return min(_MOST_CPU_RANKS, len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 1)


if __name__ == "__main__":
    print(count_ranks(sys.argv[1:]))
