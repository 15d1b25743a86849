"""An encoder and a decoder, such as T5 or BART, that turn one text into another."""

import importlib.util
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from trainer.compat.transformers import end_tokens
from trainer.config.schema import require, require_int
from trainer.errors import UserError
from trainer.interfaces.task import BuiltInTask, Setup, TaskNeeds
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome
from trainer.tasks.language.generation import Generation, padded
from trainer.text.questions import cell_of
from trainer.text.tokenizer import Tokenizing

_PACKAGES = {"chrf": ("sacrebleu", "sacrebleu"), "rouge": ("rouge_score", "rouge-score")}
_SHOWN_INPUTS = 3


@dataclass
class Outputs:
    """Generates the output for each input text, for command=predict and for the scores."""

    tokenizing: Tokenizing
    generation: Generation
    beams: int | None
    column: Any
    prefix: str

    def ask(self, question: str | Mapping[str, Any]) -> list[int]:
        return self.tokenizing.for_classifier([self.prefix + str(cell_of(question, self.column))])["input_ids"][0]

    def answer(self, model: Any, inputs: list[list[int]], seeds: list[int]) -> list[dict[str, Any]]:
        return self.generate(model, padded(inputs, self.tokenizing.tokenizer.pad_token_id or 0, "right"), seeds)

    def generate(self, model: Any, inputs: dict[str, torch.Tensor], seeds: Sequence[int] = ()) -> list[dict[str, Any]]:
        tokenizer = self.tokenizing.tokenizer
        stops = set(end_tokens(model.generation_config))
        generation = self.generation.at_most(tokenizer.model_max_length - 1)
        rows = generation.generate(model, inputs, seeds, **({"num_beams": self.beams} if self.beams else {}))
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        # BART's decoder begins with its end token.
        return [
            {"output": text.strip(), "finished": not stops.isdisjoint(row[1:])}
            for text, row in zip(texts, rows, strict=True)
        ]


class Seq2Seq(BuiltInTask):
    """task=seq2seq: trains on the model's own loss, and scores the texts that it generates."""

    needs = TaskNeeds(target="sequence", raw_inputs=True)
    predictor: Outputs

    def __init__(self, info: DataInfo, metric: str | None = "chrf", beams: int | None = None) -> None:
        require(metric is None or metric in _PACKAGES, "task.metric", metric, "chrf, rouge or null")
        if beams is not None:
            require_int("task.beams", beams, 1)
        self._info = info
        self._metric = metric
        self._beams = beams
        self._shown: list[list[int]] = []

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data = setup.config.data
        is_scored = setup.config.command != "predict"
        if is_scored and self._metric and not importlib.util.find_spec(_PACKAGES[self._metric][0]):
            raise UserError(
                f"task.metric={self._metric} needs the seq2seq extra: pip install {_PACKAGES[self._metric][1]}."
            )
        generation = Generation.of(setup)
        if is_scored:
            generation = replace(generation, temperature=0.0)
        tokenizing = Tokenizing.of(self._info, data.get("max_length"))
        self.predictor = Outputs(
            tokenizing, generation, self._beams, column=data.get("input"), prefix=data.get("prefix") or ""
        )
        batch = setup.first_batch(_SHOWN_INPUTS) if setup.first_batch else {}
        if "attention_mask" in batch:
            rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
            self._shown = [row[mask.bool()].tolist() for row, mask in rows]

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
            raise UserError("task=seq2seq needs samples with input_ids and labels. Start from experiment=seq2seq.")
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask") if name in batch}
        count = (batch["labels"] != IGNORED_LABEL).sum()
        loss = model(**inputs, labels=batch["labels"], use_cache=False).loss.float() * count
        if model.training or not self._metric:
            return Outcome(loss, count)
        decode = self._info.tokenizer.decode
        references = batch.get("reference") or [
            decode(row[row != IGNORED_LABEL], skip_special_tokens=True) for row in batch["labels"].cpu()
        ]
        # An output that is cut would be scored as a wrong one, so there is always room for the longest reference.
        room = max(self.predictor.generation.tokens, int(batch["room"][0]) if "room" in batch else 0)
        scoring = replace(self.predictor, generation=replace(self.predictor.generation, tokens=room))
        outputs = [row["output"] for row in scoring.generate(model, inputs)]
        return Outcome(loss, count, per_sample={"outputs": outputs, "references": list(references)})

    def summarize(self, means: dict[str, float], per_sample: dict[str, Any]) -> dict[str, float]:
        if self._metric == "chrf":
            import sacrebleu

            return {"chrf": sacrebleu.corpus_chrf(per_sample["outputs"], [per_sample["references"]]).score}
        if self._metric == "rouge":
            from rouge_score.rouge_scorer import RougeScorer

            scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
            scores = list(map(scorer.score, per_sample["references"], per_sample["outputs"]))
            return {
                f"rouge_{kind[5].lower()}": 100 * statistics.fmean(s[kind].fmeasure for s in scores)
                for kind in scores[0]
            }
        return {}

    def show(self, model: nn.Module) -> str | None:
        if not self._shown:
            return None
        inputs = self._info.tokenizer.batch_decode(self._shown, skip_special_tokens=True)
        rows = zip(inputs, self.predictor.answer(model, self._shown, []), strict=True)
        return "\n\n".join(f"{text}\n⟦{row['output']}⟧" for text, row in rows)
