"""The operators and Python calls of one eager MNIST step, which is what a GPU's host spends its time on.

torchrun --nproc_per_node=1 benchmarks/launches.py [overrides]

Views launch nothing and are not counted. The counts are from one optimizer step's end to the next one's.
"""

import sys
import tempfile

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.__main__ import main

counts = {"steps": 0, "operators": 0, "Python calls": 0}


class Counting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        counts["operators"] += not operator.is_view and operator.namespace != "profiler"
        return operator(*args, **(kwargs or {}))


def count_call(_frame, event, _argument):
    counts["Python calls"] += event in ("call", "c_call")


def after_step(*_, mode=Counting()):  # noqa: B008
    counts["steps"] += 1
    sys.setprofile(count_call if counts["steps"] == 23 else None)
    if counts["steps"] == 25:
        mode.__enter__()
    elif counts["steps"] == 26:
        mode.__exit__(None, None, None)
        print(f"a step has {counts['operators']} operators and {counts['Python calls']} Python calls")


if __name__ == "__main__":
    register_optimizer_step_post_hook(after_step)
    with tempfile.TemporaryDirectory() as scratch:
        job = (
            "optimizer=sgd",
            "optimizer.momentum=0.5",
            "schedule=constant",
            "train.max_steps=27",
            f"run.dir={scratch}",
        )
        sys.argv[1:1] = job
        sys.exit(main())
