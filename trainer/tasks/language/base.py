"""What the tasks that score the tokens of a causal language model share, whatever their loss."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat.peft import bare_model
from trainer.compat.transformers import config_of
from trainer.errors import UserError
from trainer.formats.cells import names_in
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.source import source_traits
from trainer.interfaces.split import LOSS_MASKS
from trainer.interfaces.task import BuiltInTask, Setup, TaskNeeds, TokenScoring
from trainer.protocols import IGNORED_LABEL, DataInfo
from trainer.tasks.batches import refuse_unused
from trainer.tasks.language.answers import Answers, prompts_in
from trainer.tasks.language.generation import Generation
from trainer.tasks.language.head import Head, measure_head
from trainer.tasks.language.log_probabilities import LEAST_WIDTH
from trainer.tasks.language.packing import Packing, TokenBatch, choose_packing, counts_places_in_row
from trainer.tasks.language.tuning import imitate_tuning, tune
from trainer.text.tokenizer import Tokenizing

_USUAL_KEYS = {"input_ids", "attention_mask", "labels"}
_PACKING_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels")
_SHOWN_PROMPTS = 3


class CausalTask(BuiltInTask):
    """Tries the model out, packs its batches and generates its answers. A subclass adds `__call__`, with the loss.

    As in transformers, a batch's `labels` are aligned with its `input_ids`, and the task shifts them by one.
    """

    needs = TaskNeeds(target="text", raw_inputs=True, scoring=TokenScoring(LEAST_WIDTH, imitate_tuning))
    _ignores_extras = True  # for a pickled task that has no value of its own
    _head: Head | None = None
    _packing: Packing | None = None
    predictor: Answers | None = None
    _prompts: tuple[list[int], ...] = ()

    def __init__(self, info: DataInfo, ignore_extras: bool = False) -> None:
        self._info = info
        self._ignores_extras = ignore_extras

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data = setup.config.data
        if self._info.tokenizer is not None:
            self.predictor = replace(
                self._answers(), generation=Generation.of(setup), columns=names_in(data.get("input"))
            )
        if setup.config.command == "predict":
            return
        self._head = measure_head(model, setup)
        has_rows_of_text = data.get("join_rows") is False and data.get("input") and not data.get("target")
        if (data.get("packing") or has_rows_of_text) and self._head:
            self._packing = choose_packing(self._models(model), setup)
        # Liger's kernels overwrite what a second backward pass would need, and a subclass may make one.
        if setup.tunes and self._head and not self.is_users:
            self.tuning = tune(self._models(model), self._packing, setup)
        if setup.first_batch and source_traits(data).gives_chats and hasattr(model, "generate"):
            self._prompts = tuple(prompts_in(setup.first_batch(_SHOWN_PROMPTS)))

    @property
    def packs(self) -> bool:
        return self._packing is not None

    @property
    def logit_width(self) -> int | None:
        return None if self._head is None else LEAST_WIDTH

    def _models(self, model: nn.Module) -> list[nn.Module]:
        """Return the model and any reference. The two must compute alike."""
        return [model] if self.reference is None else [model, self.reference]

    def arrange(self, batch: Any, model: nn.Module) -> TokenBatch:
        """Find the tokens that are scored, and pack the sequences if the model has passed that trial."""
        if isinstance(batch, TokenBatch):
            return batch
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UserError("task=causal_lm needs samples with input_ids. Start from experiment=causal_lm.")
        batch = self._usable(batch, model)
        tokens = batch.pop("input_ids")
        mask = batch.pop("attention_mask", None)
        labels = batch.pop("labels", tokens)
        positions = batch.get("position_ids")  # where they begin again, a text begins that nothing predicts
        if positions is not None and mask is None:
            _refuse_if_texts_depend_on_place(model, positions)
        for scored in (mask, positions, *(batch.pop(name, None) for name in LOSS_MASKS)):
            if scored is not None and scored.shape == labels.shape:
                labels = labels.masked_fill(scored == 0, IGNORED_LABEL)
        if mask is not None and mask.shape == tokens.shape:  # the pad token may have no embedding
            tokens = tokens.masked_fill(mask == 0, 0)
        targets = batch.pop("shift_labels", functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL))
        return TokenBatch.of({**batch, "input_ids": tokens, "attention_mask": mask}, labels, targets, self._packing)

    def _usable(self, batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
        """Keep the keys that the task or the model reads. A model would take any other without a word."""
        if not (others := batch.keys() - _USUAL_KEYS):
            return dict(batch)
        known = others & {*inspect.signature(type(bare_model(model)).forward).parameters, *LOSS_MASKS, *_PACKING_KEYS}
        if not self._ignores_extras:
            refuse_unused(others - known)
        return {key: value for key, value in batch.items() if key in _USUAL_KEYS or key in known}

    def _answers(self) -> Answers:
        is_chat = "chat_template" in self._info.preprocessing
        return self.predictor or Answers(Tokenizing.of(self._info, None), is_chat, Generation())

    def show(self, model: nn.Module) -> str | None:
        return self._answers().show(model, list(self._prompts)) if self._prompts else None

    def continue_text(self, model: Any, prompt: str, count: int, temperature: float, seed: int) -> str:
        """Return a chat model's answer, or else the prompt followed by up to `count` generated tokens."""
        answers = replace(self._answers(), generation=Generation(count, temperature))
        try:
            tokens = answers.ask(prompt)
        except BadSample as error:
            raise UserError(f"input{str(error).removeprefix('it')}") from None
        torch.manual_seed(seed)
        output = answers.answer(model, [tokens])[0]["output"]
        return output if answers.is_chat else prompt + output


def _refuse_if_texts_depend_on_place(model: Any, positions: Tensor) -> None:
    config = config_of(bare_model(model))
    if config is not None and counts_places_in_row(config) and (positions[..., 1:] == 0).any():
        raise UserError(
            "the samples hold several texts each, and this model would treat a text by its place in the row. Give each "
            "text a sample of its own."
        )


def scored_in(logits: Tensor, rows: TokenBatch) -> Tensor:
    """Return each scored token's log-probability, given the logits of all tokens."""
    return -functional.cross_entropy(logits.flatten(0, 1)[rows.places].float(), rows.targets, reduction="none")
