"""The doctor compares the fast paths of language models with transformers' own loss, on a small Llama of its own."""

import copy
import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from trainer.config.schema import Config, TrainConfig
from trainer.device.choice import DTYPES, autocast
from trainer.interfaces.task import Setup
from trainer.models.hub.quantization import NF4Matrix
from trainer.parallel.sharding import Sharding
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.report.checks import Check
from trainer.runtime.session import Session
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.language.trials import relative_error

_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 32_003}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_LENGTHS = (300, 170, 150, 9)  # enough for the head to go through the vocabulary in parts
_TOLERANCES = {"fp32": 0.005, "fp16": 0.01, "bf16": 0.05}  # float32 products may use TF32


class LanguageTrials:
    """Each trial takes the gradient of one packed batch. The plain path takes it one sequence at a time."""

    def __init__(self, session: Session) -> None:
        import transformers

        self._session = session
        self._world = session.world
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self._model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHAPE, **_HEADS))
            tokens = torch.randint(_SHAPE["vocab_size"], (len(_LENGTHS), max(_LENGTHS)))
        mask = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
        self._batch = {"input_ids": tokens, "attention_mask": mask.long()}
        plain = copy.deepcopy(self._model).to(self._world.device)
        for row, length in zip(tokens.to(self._world.device), _LENGTHS, strict=True):
            (plain(input_ids=row[None, :length], labels=row[None, :length]).loss * (length - 1)).backward()
        self._expected = {name: parameter.grad for name, parameter in plain.named_parameters()}

    def packing(self, name: str) -> Check:
        return self._trial(name, "fp32", "data.packing=false")

    def tuned_step(self, name: str) -> Check:
        precision = self._session.precision(Config(train=TrainConfig(precision="auto")))
        return self._trial(name, precision, "train.tuned_step=false", is_tuned=True)

    def sharding(self, name: str) -> Check:
        return self._trial(name, "fp32", "distributed.strategy=ddp", is_sharded=True)

    def _trial(self, name: str, precision: str, remedy: str, is_tuned: bool = False, is_sharded: bool = False) -> Check:
        world = self._world
        model = copy.deepcopy(self._model)
        task = CausalLM(DataInfo())
        config = Config(data={"packing": True}, train=TrainConfig(tuned_step=is_tuned))
        with ExitStack() as undo, world.slow_start():
            sharding = Sharding(model, config, precision, shard_ranks=world.size, world=world) if is_sharded else None
            if sharding:
                undo.callback(sharding.close)
                sharding.apply(restores=False)
            else:
                model.to(world.device)
            dtype = DTYPES.get(precision, torch.float32)
            with torch.no_grad(), autocast(precision, world.device):
                setup = Setup(config, world.device, is_sharded, agree=world.all_agree, undo=undo, dtype=dtype)
                task.prepare(model, setup)
            if sharding:
                undo.enter_context(sharding.training_pass())
            with autocast(precision, world.device):
                loss = task(model, world.upload(task.arrange(self._batch, model)), None).loss
            loss.backward()
            error = max(self._error(key, parameter.grad, sharding) for key, parameter in model.named_parameters())
        if not error <= _TOLERANCES[precision]:
            return Check(name, "fail", f"the gradient DIFFERS from the plain path's by {error:.2g}", f"Set {remedy}.")
        if task.tuning and task.tuning.gave_way:
            reasons = "; ".join(f"without {part}, since {why}" for part, why in task.tuning.gave_way.items())
            return Check(name, "warn", f"it goes {reasons}", "Runs will do the same.")
        used = f" with {', '.join(task.tuning.used)}" if task.tuning else ""
        return Check(name, "pass", f"in {precision}{used}, the gradient is within {error:.2g} of the plain path's")

    def _error(self, name: str, gradient: Any, sharding: Sharding | None) -> float:
        expected: Tensor = self._expected[name]
        if sharding and name in sharding.names:
            gradient = gradient.to_local()
            expected = sharding.copy_own_rows(expected)
        return relative_error(gradient, expected) if expected.numel() else 0.0


def _four_bits(name: str, world: World) -> Check:
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    packed = NF4Matrix(matrix.shape, matrix.dtype).fill(matrix)
    expected = packed.values()
    with world.slow_start():
        error = relative_error(packed.to(world.device).values().cpu(), expected)
    if error > _TOLERANCES["fp32"]:
        remedy = "Install a bitsandbytes that is built for this GPU, or leave model.quantize out."
        return Check(name, "fail", f"the GPU's values DIFFER from the CPU's by {error:.2g}", remedy)
    return Check(name, "pass", "the GPU unpacks them to the CPU's values")


def language_trials(session: Session) -> dict[str, Callable[[str], Check]]:
    """Return, by name, the trials for which the libraries are installed."""
    if not importlib.util.find_spec("transformers"):
        return {}
    with session.world.slow_start():
        own = LanguageTrials(session)
    trials: dict[str, Callable[[str], Check]] = {"packing and the head": own.packing, "tuned step": own.tuned_step}
    if session.world.size > 1:
        trials["sharding"] = own.sharding
    if importlib.util.find_spec("bitsandbytes"):
        trials["four bits"] = lambda name: _four_bits(name, session.world)
    return trials
