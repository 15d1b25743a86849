"""Trains a reward model on pairs, with the loss of Bradley and Terry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn import functional

from trainer.compat.peft import bare_model
from trainer.config.schema import require
from trainer.errors import UserError
from trainer.formats.cells import names_in
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.model_io import rounded
from trainer.interfaces.source import source_traits
from trainer.interfaces.task import BuiltInTask, Setup, TaskNeeds
from trainer.protocols import DataInfo, Outcome
from trainer.tasks.language.dropout import turn_off_dropout
from trainer.tasks.language.packing import Packing, TokenBatch, choose_packing
from trainer.tasks.language.reward_model import TextScorer, as_scored, head_inputs, scores_of, token_head
from trainer.text.chat.layouts import Row, read_example


@dataclass
class Scores:
    """Scores conversations, texts or pairs for command=predict."""

    scorer: TextScorer
    setup: Setup

    def ask(self, question: str | Mapping[str, Any]) -> dict[str, list[int]]:
        """Return the tokens of each text, by the column that gets its score."""
        row = Row({"text": question} if isinstance(question, str) else question)
        if row.filled("chosen", "rejected"):
            pair = read_example(row, names_in(self.setup.config.data.get("input")), None, wants_pairs=True)
            return {f"reward_{side}": self.scorer.tokens_of(pair[side]) for side in ("chosen", "rejected")}
        example = read_example(row, (), None, wants_pairs=False)
        if "input_ids" in example or not any(map(example.get, ("messages", "text", "completion"))):
            raise BadSample("it has no text.")
        return {"reward": self.scorer.tokens_of(example)}

    def answer(self, model: Any, inputs: list[dict[str, list[int]]], seeds: list[int]) -> list[dict[str, Any]]:
        texts = [tokens for each in inputs for tokens in each.values()]
        scores = iter(self.setup.at_own_pace(model, lambda: self.scorer.scores(texts)))
        return [{name: rounded(next(scores)) for name in each} for each in inputs]


class RewardModelling(BuiltInTask):
    """task=reward: the model gives a text one number, which is to be higher for the chosen answer."""

    needs = TaskNeeds(target="ranking", raw_inputs=True)
    _packing: Packing | None = None

    def __init__(self, info: DataInfo, centering: float = 0.0) -> None:
        is_usable = type(centering) in (int, float) and centering >= 0
        require(is_usable, "task.centering", centering, "a number of at least 0")
        self._info = info
        self._centering = centering

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        if not source_traits(setup.config.data).gives_chats:
            raise UserError("task=reward needs the pairs of data=chats. Start from experiment=reward.")
        bare = bare_model(model)
        if not hasattr(bare, "config") or bare.can_generate():
            raise UserError("task=reward needs an AutoModelForSequenceClassification with num_labels=1.")
        self.predictor = Scores(TextScorer(model, self._info.tokenizer, "the model"), setup)
        config = bare.config.get_text_config()
        if config.pad_token_id is None:  # transformers refuses a batch without one
            config.pad_token_id = self._info.tokenizer.pad_token_id or self._info.tokenizer.eos_token_id
        if setup.config.command != "predict" and setup.config.data.get("packing") and token_head(model):
            self._packing = choose_packing([model], setup, outputs_of=head_inputs)

    @property
    def packs(self) -> bool:
        return self._packing is not None

    def set_modes(self, model: nn.Module) -> None:
        """Turn dropout off, as a pair's two scores would differ by chance."""
        turn_off_dropout(model, "task=reward")

    def arrange(self, batch: Any, model: nn.Module) -> TokenBatch:
        if isinstance(batch, TokenBatch):
            return batch
        return as_scored(model, batch, self._packing)._replace(extras={"margins": batch["margin"][::2].float()})

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        assert rows.extras
        chosen, rejected = scores_of(model, rows).view(-1, 2).unbind(1)
        losses = -functional.logsigmoid(chosen - rejected - rows.extras["margins"])
        losses = losses + self._centering * (chosen + rejected).square()
        margins = chosen - rejected
        figures = {"accuracy": margins > 0, "margin": margins, "reward_chosen": chosen, "reward_rejected": rejected}
        return Outcome(losses.sum(), len(losses), {name: values.detach().sum() for name, values in figures.items()})
