"""An encoder and a decoder, such as Whisper, that write down what a clip says."""

import functools
import importlib.util
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.audio.decoder import decode, resampled
from trainer.audio.features import Features
from trainer.compat.transformers import quietly
from trainer.config.schema import require, require_int
from trainer.errors import UserError
from trainer.formats.media import file_in
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.task import BuiltInTask, Setup, TaskNeeds
from trainer.protocols import IGNORED_LABEL, DataInfo, Outcome, UnreadableSample
from trainer.tasks.language.generation import as_progress
from trainer.text.questions import cell_of, folder_of

_OPENING_TOKENS = 4  # Whisper's start, language, task and lack of timestamps


@dataclass
class Transcripts:
    """Generates the text of each clip, for command=predict and for the scores."""

    features: Features
    tokenizer: Any
    beams: int
    setup: Setup

    def ask(self, question: Any) -> np.ndarray:
        """Return the wave of a file, of a row that names or holds one, or of an `array` with its `sampling_rate`."""
        clip = question
        if isinstance(question, Mapping) and "array" not in question:
            clip = cell_of(question, self.setup.config.data.get("input"))
        if isinstance(clip, Mapping) and {"array", "sampling_rate"} <= clip.keys():
            wave = np.asarray(clip["array"], np.float32)
            if wave.ndim != 1 or not len(wave):
                raise BadSample("its array must have the values of one channel.")
            return resampled(wave, clip["sampling_rate"], self.features.rate)
        try:
            return decode(file_in(clip, folder_of(question)), self.features.rate)
        except UnreadableSample as error:
            raise BadSample(str(error)) from None

    def answer(self, model: Any, waves: list[np.ndarray], seeds: list[int]) -> list[dict[str, Any]]:
        short = [wave for wave in waves if not self.features.is_long(wave)]

        def work() -> list[str]:
            of_short = iter(self._texts(model, self.features(short)) if short else ())
            return [self._long_text(model, wave) if self.features.is_long(wave) else next(of_short) for wave in waves]

        return [{"output": text} for text in self._generating(model, work)]

    def of_batch(self, model: Any, inputs: dict[str, Tensor]) -> list[str]:
        return self._generating(model, functools.partial(self._texts, model, inputs))

    def _generating(self, model: Any, work: Callable[[], list[str]]) -> list[str]:
        with quietly():  # Whisper's generate warns of its own arguments in each call
            return self.setup.at_own_pace(model, work)

    def _long_text(self, model: Any, wave: np.ndarray) -> str:
        """Whisper finds by its timestamps where the next window begins."""
        return self._texts(model, self.features([wave]), return_timestamps=True)[0]

    def _texts(self, model: Any, inputs: dict[str, Tensor], **options: Any) -> list[str]:
        import transformers

        rows = model.generate(
            **{name: values.to(self.setup.device) for name, values in inputs.items()},
            max_new_tokens=most_new_tokens(self.tokenizer, self.setup.config.predict.tokens),
            max_length=None,
            num_beams=self.beams,
            do_sample=False,
            use_cache=True,
            logits_processor=transformers.LogitsProcessorList([as_progress]),
            **options,
        )
        return [text.strip() for text in self.tokenizer.batch_decode(rows.tolist(), skip_special_tokens=True)]


def most_new_tokens(tokenizer: Any, wanted: int) -> int:
    return min(wanted, tokenizer.model_max_length - _OPENING_TOKENS)


class SpeechToText(BuiltInTask):
    """task=speech: trains on the model's own loss, and counts the errors in the transcripts that it generates."""

    needs = TaskNeeds(target="speech", raw_inputs=True)
    monitor = "wer"
    any_input = {"array": [0.0] * 16_000, "sampling_rate": 16_000}  # noqa: RUF012
    predictor: Transcripts

    def __init__(self, info: DataInfo, beams: int = 5, normalize: bool = True) -> None:
        require_int("task.beams", beams, 1)
        require(isinstance(normalize, bool), "task.normalize", normalize, "true or false")
        self._info = info
        self._beams = beams
        self._normalizes = normalize

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        config = setup.config
        if config.command != "predict" and not importlib.util.find_spec("jiwer"):
            raise UserError("task=speech needs the speech extra. Install it: pip install soundfile soxr jiwer.")
        require(not config.predict.temperature, "predict.temperature", config.predict.temperature, "0 for speech")
        self.predictor = Transcripts(Features(self._info), self._info.tokenizer, self._beams, setup)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise UserError("task=speech needs samples with a clip's features and labels. Use experiment=speech.")
        labels = batch["labels"]
        inputs = {name: values for name, values in batch.items() if name not in ("labels", "reference")}
        count = (labels != IGNORED_LABEL).sum()
        loss = model(**inputs, labels=labels, use_cache=False).loss.float() * count
        if model.training:
            return Outcome(loss, count)
        references = batch.get("reference") or [
            self._info.tokenizer.decode(row[row != IGNORED_LABEL], skip_special_tokens=True) for row in labels.cpu()
        ]
        outputs = self.predictor.of_batch(model, inputs)
        return Outcome(loss, count, per_sample={"outputs": outputs, "references": list(references)})

    def summarize(self, means: dict[str, float], per_sample: dict[str, Any]) -> dict[str, float]:
        """Each rate is all edits over all words or characters of the references, and no mean over clips."""
        import jiwer

        references, outputs = (list(map(self._compared, per_sample[name])) for name in ("references", "outputs"))
        return {"wer": jiwer.wer(references, outputs), "cer": jiwer.cer(references, outputs)}

    def _compared(self, text: str) -> str:
        if self._normalizes:
            lower = unicodedata.normalize("NFKC", text).lower()
            text = "".join(sign for sign in lower if not unicodedata.category(sign).startswith("P"))
        return " ".join(text.split())
