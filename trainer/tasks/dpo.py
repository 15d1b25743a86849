"""Direct preference optimisation (Rafailov and others, 2023)."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat.peft import adapter_layers, adapters_off, has_adapters
from trainer.compat.transformers import has_extra_loss
from trainer.config.schema import require
from trainer.errors import UserError
from trainer.interfaces.task import Setup
from trainer.protocols import DataInfo, Outcome
from trainer.tasks.causal_lm import CausalLM, scored_in
from trainer.tasks.language.packing import Rows


class DPO(CausalLM):
    """A batch has two rows for each pair, the chosen and then the rejected."""

    needs = replace(CausalLM.needs, target="preference", reference=True)

    def __init__(self, info: DataInfo, beta: float = 0.1) -> None:
        require(isinstance(beta, int | float) and beta > 0, "task.beta", beta, "a number above 0")
        super().__init__(info)
        self.beta = beta

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        if "train_on" not in setup.config.data:
            raise UserError("task=dpo needs the pairs of data=chats. Start from experiment=dpo.")
        super().prepare(model, setup)

    def _models(self, model: nn.Module) -> list[nn.Module]:
        return [model] if self.reference is None else [model, self.reference]

    def set_modes(self, model: nn.Module) -> None:
        """Turn dropout off, as the model and its reference would otherwise differ by chance."""
        for module in model.modules():
            # transformers recomputes a block only in training mode.
            module.training = module is model or getattr(module, "gradient_checkpointing", False) is True
            for name in ("dropout", "layerdrop", "hidden_dropout", "activation_dropout"):
                if module.training and isinstance(rate := getattr(module, name, None), float) and rate:
                    raise UserError(
                        "DPO cannot turn this model's dropout off under model.gradient_checkpointing. "
                        "Use train.activation_checkpointing=true."
                    )

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        with torch.no_grad(), _without_adapters(model if self.reference is None else nn.Module()):
            before = self._per_token(model if self.reference is None else self.reference, rows)[0]
        after, router_loss = self._per_token(model, rows, model.training and has_extra_loss(model))
        # Subtracting token by token keeps the digits that two long sums would lose.
        chosen, rejected = (self.beta * rows.sums(after - before)).view(-1, 2).unbind(1)
        margins = chosen - rejected
        figures = {"accuracy": margins > 0, "margin": margins, "reward_chosen": chosen, "reward_rejected": rejected}
        metrics = {name: values.detach().sum() for name, values in figures.items()}
        loss = -functional.logsigmoid(margins).sum()
        return Outcome(loss if router_loss is None else loss + router_loss * len(margins), len(margins), metrics)

    def _per_token(self, model: Any, rows: Rows, with_router: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return each scored token's log-probability, and if asked the loss that balances a mixture's experts."""
        if self._head:
            return self._head.score(model, rows, with_router)
        output = rows.run(model)
        balance = getattr(output, "aux_loss", None) if with_router else None
        weighted = None if balance is None else model.config.get_text_config().router_aux_loss_coef * balance
        return scored_in(output.logits, rows), weighted

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {}


def _without_adapters(model: nn.Module) -> AbstractContextManager[None]:
    layers = adapter_layers(model)
    if has_adapters(model) and not layers:
        raise UserError("DPO can turn off only adapters that are layers, such as LoRA's. Use model.lora_rank.")
    return adapters_off(layers)
