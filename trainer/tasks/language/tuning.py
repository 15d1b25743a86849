"""The tuned step of a language model on a GPU: varlen attention, fused kernels, and residuals in bf16.

Each kernel must give the plain values and gradients, and then the whole model must give its plain logits. Whatever
fails on any rank is left out on all.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat.peft import bare_model
from trainer.errors import headline, some
from trainer.interfaces.task import Setup, Tuning
from trainer.protocols import report_progress
from trainer.tasks.language import attention
from trainer.tasks.language.fusion import Site, find_sites, is_rms_norm
from trainer.tasks.language.kernels import FORMULAS, Kernels, liger
from trainer.tasks.language.packing import Packing, trial_batch
from trainer.tasks.language.trials import Draw, difference, relative_error

log = logging.getLogger(__name__)

VARLEN = "varlen attention"
NARROW_STREAM = "bf16 residuals"
_KERNEL_ROUNDING = {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.02}
_MODEL_ROUNDING = {torch.float32: 0.01, torch.float16: 0.02, torch.bfloat16: 0.1}  # float32 products may use TF32
_TRIAL_LENGTHS = (19, 1, 12)
_TRIAL_WINDOW = 4


def tune(models: list[Any], packing: Packing | None, setup: Setup) -> Tuning:
    """`models` are the model and any reference, which must compute alike. All ranks must call it."""
    tuning = Tuning()
    bare = [bare_model(model) for model in models]
    sites = [site for model in bare for site in find_sites(model)]
    logits = functools.partial(_trial_logits, models[0], packing, setup)
    expected = logits()
    with ExitStack() as undo:
        if packing == "buckets" and setup.dtype != torch.float32:
            _use_varlen(bare, tuning, setup, undo)
        # The compiler and the hub's kernels do the same job.
        if not setup.config.train.compile and not setup.config.model.get("use_kernels"):
            _fuse(sites, tuning, setup, undo)
        if setup.dtype == torch.bfloat16 and all(narrow_stream(model, sites, undo) for model in bare):
            tuning.used.append(NARROW_STREAM)
        problem = None
        if tuning.used:
            problem = _problem(lambda: relative_error(logits(), expected), _MODEL_ROUNDING[setup.dtype], setup)
        if problem:
            setup.abandon_pass()
            tuning = Tuning([], tuning.gave_way | dict.fromkeys(tuning.used, f"in the whole model {problem}"))
        else:
            setup.undo.enter_context(undo.pop_all())
    _announce(tuning)
    return tuning


def imitate_tuning(
    model: nn.Module, *, tokens: int, precision: str, kernel: Callable[..., Tensor], undo: ExitStack
) -> None:
    """Tune an outline for the memory estimate, as if every trial had passed."""
    bare = bare_model(model)
    sites = find_sites(bare)
    stand_ins = Kernels(
        norm=lambda hidden, weight, *_: kernel(hidden, weight), rope=FORMULAS.rope, swiglu=kernel, geglu=kernel
    )
    fuse(sites, stand_ins, undo)
    if attention.use_buckets(bare, undo):
        attention.use_varlen(bare, undo)
    if precision == "bf16":
        narrow_stream(bare, sites, undo)
    undo.enter_context(attention.in_buckets(attention.Buckets.of(torch.tensor([tokens]))))


def _trial_logits(model: Any, packing: Packing | None, setup: Setup) -> Tensor:
    size = min(bare_model(model).config.get_text_config().vocab_size, 1000)
    sequences = [[(3 + length + 7 * place) % size for place in range(length)] for length in (13, 6)]
    logits = trial_batch(sequences, packing, setup.device).run(model).logits.float().nan_to_num(neginf=0)
    return logits - logits.mean(-1, keepdim=True)  # a shift of all logits changes no probability


def _problem(measure: Callable[[], float], tolerance: float, setup: Setup) -> str | None:
    """Run a trial on all ranks, and return what went wrong with it on any."""
    report_progress()
    try:
        error = measure()
        problem = None if error <= tolerance else f"it differs from the plain path by {error:.2g}"
    except Exception as failure:  # Triton and its compiler raise many kinds of errors
        problem = f"it failed ({headline(failure)[:200]})"
    return None if setup.agree(problem is None) else problem or "it failed on another rank"


def _use_varlen(models: list[Any], tuning: Tuning, setup: Setup, undo: ExitStack) -> None:
    measure = functools.partial(_varlen_difference, models[0].config.get_text_config(), setup)
    if setup.device.type == "cuda" and torch.cuda.get_device_capability(setup.device) < (8, 0):
        return  # the flash kernel needs Ampere
    if problem := _problem(measure, _KERNEL_ROUNDING[setup.dtype], setup):
        tuning.gave_way[VARLEN] = problem
    elif all(attention.use_varlen(model, undo) for model in models):
        tuning.used.append(VARLEN)


def _varlen_difference(config: Any, setup: Setup) -> float:
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    draw = Draw(setup.device, setup.dtype)
    inputs = [draw(sum(_TRIAL_LENGTHS), count, min(-width % 8 + width, 256)) for count in (heads, key_heads, key_heads)]
    lengths = torch.tensor(_TRIAL_LENGTHS, device=setup.device)
    layout: dict[str, Any] = {"bounds": attention.bounds_of(lengths), "longest": max(_TRIAL_LENGTHS), "scale": None}
    return max(
        difference(
            functools.partial(attention.varlen, **layout, window=window),
            functools.partial(_one_by_one, window=window),
            inputs,
        )
        for window in (attention.UNLIMITED, _TRIAL_WINDOW)
    )


def _one_by_one(query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
    outputs = []
    for parts in zip(*(each.split(list(_TRIAL_LENGTHS)) for each in (query, key, value)), strict=True):
        seen = query.new_ones((len(parts[0]), len(parts[0])), dtype=torch.bool).tril()
        seen = seen if window == attention.UNLIMITED else seen.triu(-window)
        queries, keys, values = (part.transpose(0, 1) for part in parts)
        outputs.append(functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)


def _fuse(sites: list[Site], tuning: Tuning, setup: Setup, undo: ExitStack) -> None:
    for name in sorted({site.name for site in sites}):
        named = [site for site in sites if site.name == name]
        measure = functools.partial(_kernel_difference, named, setup)
        if problem := _problem(measure, _KERNEL_ROUNDING[setup.dtype], setup):
            tuning.gave_way[name] = problem
        else:
            fuse(named, liger(), undo)
            tuning.used.append(name)


def _kernel_difference(sites: list[Site], setup: Setup) -> float:
    one_of_each = {site.kind(): site for site in sites}.values()
    return max(site.difference(liger(), setup.device, setup.dtype) for site in one_of_each)


def fuse(sites: list[Site], kernels: Kernels, undo: ExitStack) -> None:
    for site in sites:
        site.fuse(kernels, undo)


def narrow_stream(model: Any, sites: list[Site], undo: ExitStack) -> bool:
    """Keep the residuals in bf16, if the model has only norms that are known to work in float32 within.

    Otherwise autocast makes a bf16 copy of each norm's output for each projection, and autograd keeps them all.
    """
    known = {site.module for site in sites}
    norms = [
        module for module in model.get_decoder().modules() if is_rms_norm(module) or isinstance(module, nn.LayerNorm)
    ]
    if not norms or not known.issuperset(norms):
        return False
    undo.enter_context(model.get_input_embeddings().register_forward_hook(_as_autocast_would))
    return True


def _as_autocast_would(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.bfloat16() if torch.is_autocast_enabled(output.device.type) else output


def _announce(tuning: Tuning) -> None:
    if tuning.used:
        log.info("the tuned step has passed its trials, and uses: %s", some(tuning.used))
    for reason in dict.fromkeys(tuning.gave_way.values()):
        names = [name for name, own in tuning.gave_way.items() if own == reason]
        log.warning("the step is slower than it could be: it goes without %s, since %s", some(names), reason)
