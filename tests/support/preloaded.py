"""The fork server imports this, and so does once what each job would do again.

Nothing here may start a thread or ask about CUDA, since the forks would suffer from either.
"""

import gc
import importlib
import itertools
import os
import pkgutil
import sys
import weakref
from contextlib import suppress

import uncollected

LIBRARIES = (
    *("torch", "torch._dynamo", "torch.distributed.run", "torch.utils.tensorboard", "torchvision", "timm", "duckdb"),
    "torch._inductor.compile_fx",  # bitsandbytes imports it, and peft imports bitsandbytes for any adapter
    *("peft", "tabulate", "transformers.models.auto.tokenization_auto"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "t5")),
)


def _import_all():
    import trainer

    own = [module.name for module in pkgutil.walk_packages(trainer.__path__, "trainer.")]
    for name in (*LIBRARIES, *own):
        with suppress(ImportError):  # the job that needs it will say so
            importlib.import_module(name)


def _compose_usual_configs():
    """Hydra is slow at its first config, and the trainer remembers each choice of options."""
    from harness import CUSTOM

    from trainer.config.composition import compose
    from trainer.config.overrides import parse
    from trainer.config.validation import to_config

    def composed(*words):
        arguments = parse(list(words))
        return compose(arguments, arguments.jobs()[0][1])

    to_config(composed(*CUSTOM))
    for optimizer, task in itertools.product(("sgd", "adamw", "custom"), ("classification", "custom")):
        composed(*CUSTOM, f"optimizer={optimizer}", f"task={task}")
    for recipe in ("linear", "sft", "dpo", "causal_lm"):
        composed(f"experiment={recipe}")


def _spare_torchrun_its_stack_walks():
    """Each looks up the file of every module, for a name in an event that nobody reads."""
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    dynamic_rendezvous.get_method_name = lambda depth=2: ""


os.environ["TORCHINDUCTOR_USE_EXPERIMENTAL_BENCHMARKER"] = "0"  # or torch 2.11 asks about CUDA as it imports inductor
sys.dont_write_bytecode = False  # or each job would compile the tests' modules anew
gc.disable()
_import_all()
_compose_usual_configs()
_spare_torchrun_its_stack_walks()
for finalizer in weakref.finalize._registry:
    finalizer.atexit = False  # or each rank would spend its exit on unregistering torch's operators
uncollected.keep_all_that_exists()
gc.set_threshold(50_000)  # a job imports more, and the collector would go through that again and again
gc.enable()
