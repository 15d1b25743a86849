"""Takes raw inputs to answers, once as the run does and once as a user of the export will."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.compat.peft import bare_model
from trainer.interfaces.model import TRIAL_TEXTS
from trainer.models.hub.pictures import is_prepared_as, trial_image
from trainer.models.hub.pretrained import pretrained_of
from trainer.protocols import report_progress
from trainer.tasks.embeddings import vectors_of
from trainer.tasks.language.generation import Generation
from trainer.text.prompts import prompt_length

_NEW_TOKENS = 4
_CHAT = [{"role": "user", "content": TRIAL_TEXTS[0]}]


class Differs(Exception):
    """The export is not the run's model. The argument says in what."""


def difference(found: Tensor, expected: Tensor) -> float:
    """Relative to the largest output. Some models rule a token out with an infinite logit."""
    if found.shape != expected.shape:
        return float("inf")
    found, expected = (values.nan_to_num(torch.nan, neginf=0) for values in (found, expected))
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12)) if len(expected) else 0.0


@dataclass
class Trial:
    """The run's side of the comparison."""

    model: Any
    tokenizer: Any
    preprocessing: Mapping[str, Any]  # empty unless the run prepares images itself
    input_shape: list[int] | None
    side_files: Path | None
    trust: dict[str, bool]
    processor: Any = None  # of images or sound

    def __post_init__(self) -> None:
        self.batches = self._batches(self.tokenizer) + _with_image(self.processor)

    @torch.no_grad()
    def outputs(self, model: Any, batches: list[dict[str, Tensor]] | None = None) -> Tensor:
        found = []
        for batch in self.batches if batches is None else batches:
            if model.config.is_encoder_decoder and model.can_generate():
                batch = {**batch, "decoder_input_ids": torch.tensor([[1, 2, 3]])}
            found.append(model(**batch)[0].float().flatten())
            report_progress()
        return torch.cat([torch.empty(0), *found])

    def _batches(self, tokenizer: Any) -> list[dict[str, Tensor]]:
        """Return none for a model whose inputs only the user's own task can make."""
        main_input = bare_model(self.model).main_input_name
        if main_input == "input_ids" and tokenizer is not None:
            batches = [dict(tokenizer(text, return_tensors="pt", truncation=True)) for text in TRIAL_TEXTS]
        elif main_input == "input_ids":
            batches = [{"input_ids": torch.tensor([[1, 2, 3, 4]])}]
        elif main_input == "pixel_values":
            side = getattr(self.model.config, "image_size", None)
            side = side if isinstance(side, int) else 224
            shape = self.input_shape or (3, side, side)
            batches = [{"pixel_values": torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}]
        else:
            batches = self._sound(self.side_files)
        hub = pretrained_of(self.model)
        if hub is None or hub.auto_class.__name__ not in _USUAL_CLASSES:
            try:
                self.outputs(self.model, batches)
            except (TypeError, ValueError, RuntimeError, AttributeError, IndexError):
                return []
        return batches

    def _sound(self, folder: Path | None) -> list[dict[str, Tensor]]:
        import transformers

        if not folder or not any(folder.glob("*processor_config.json")):
            return []
        try:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **self.trust)
        except (OSError, ValueError):
            return []
        wave = np.sin(np.arange(extractor.sampling_rate) / 10)
        return [dict(extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt"))]

    def compare(self, exported: Any, folder: Path) -> float:
        """Return how far the export's outputs are from the model's. Raise Differs for any other difference."""
        import transformers

        batches = self.batches
        if self.tokenizer is not None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **self.trust)
            if self._tokens(tokenizer) != self._tokens(self.tokenizer):
                raise Differs("its tokenizer gives other tokens")
            batches = batches and self._batches(tokenizer)
        if self.processor is not None:
            processor = transformers.AutoProcessor.from_pretrained(folder, **self.trust)
            batches = (
                self._sound(folder) if hasattr(processor, "feature_extractor") else batches + _with_image(processor)
            )
        if self.preprocessing:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **self.trust)
            pixels = processor(trial_image(), return_tensors="pt")["pixel_values"]
            if not is_prepared_as(pixels[0].permute(1, 2, 0).numpy(), self.preprocessing):
                raise Differs("its image processor cannot prepare images as the run does")
        if exported.config.id2label != self.model.config.id2label:
            raise Differs("it has other labels")
        if self.model.can_generate() and batches and self.tokenizer is not None:
            self._compare_generated(exported, batches[0])
        return difference(self.outputs(exported, batches), self.outputs(self.model))

    def _tokens(self, tokenizer: Any) -> list[Any]:
        too_long = TRIAL_TEXTS[0] * min(self.tokenizer.model_max_length, 1024)
        tokens = [tokenizer([*TRIAL_TEXTS, too_long], truncation=True)["input_ids"], tokenizer.pad_token_id]
        if getattr(self.tokenizer, "tgt_lang", None):
            tokens.append(tokenizer(text_target=TRIAL_TEXTS)["input_ids"])
        hub = pretrained_of(self.model)
        if self.tokenizer.chat_template and hub and hub.stop_tokens:
            tokens.append(tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, return_dict=False))
        return tokens

    @torch.no_grad()
    def _compare_generated(self, exported: Any, batch: dict[str, Tensor]) -> None:
        inputs = {name: value for name, value in batch.items() if name != "token_type_ids"}
        if "input_ids" in inputs:  # a model with few positions must have room for its answer
            inputs = {name: value[:, : self.tokenizer.model_max_length // 2] for name, value in inputs.items()}
        options = {"max_new_tokens": _NEW_TOKENS, "max_length": None, "do_sample": False, "num_return_sequences": 1}
        if "input_ids" in inputs:
            ours = Generation(_NEW_TOKENS).generate(self.model, inputs)
        else:
            ours = self.model.generate(**inputs, **options).tolist()
        if exported.generate(**inputs, **options).tolist() != ours:
            raise Differs("it generates other tokens")


def _with_image(processor: Any) -> list[dict[str, Tensor]]:
    """Return a chat with an image as a user would prepare it, if the processor is for those."""
    if not (hasattr(processor, "image_processor") and processor.chat_template):
        return []
    parts = [{"type": "image", "image": trial_image()}, {"type": "text", "text": TRIAL_TEXTS[0]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return [dict(processor.apply_chat_template([{"role": "user", "content": parts}], **options))]


_USUAL_CLASSES = tuple(
    f"AutoModelFor{task}"
    for task in ("CausalLM", "Seq2SeqLM", "SequenceClassification", "TokenClassification", "ImageClassification")
)


@torch.no_grad()
def compare_vectors(trial: Trial, head: Any, prompts: Mapping[str, str], folder: Path) -> float:
    """Return how far the vectors of sentence-transformers are from the run's."""
    from sentence_transformers import SentenceTransformer

    options = {"model_kwargs": {"dtype": torch.float32}, "local_files_only": True, **trial.trust}
    exported: Any = SentenceTransformer(str(folder), device="cpu", **options)  # type: ignore[arg-type]
    if exported.similarity_fn_name != head.similarity or exported.max_seq_length != trial.tokenizer.model_max_length:
        raise Differs("it has another similarity or length")
    found = []
    expected = []
    for role, prompt in prompts.items():
        for text in TRIAL_TEXTS:
            found.append(getattr(exported, f"encode_{role}")(text, convert_to_tensor=True, show_progress_bar=False))
            inputs = trial.tokenizer(prompt + text, return_tensors="pt", truncation=True, return_attention_mask=True)
            expected.append(vectors_of(trial.model, head, inputs, prompt_length(trial.tokenizer, prompt))[0])
    return difference(torch.cat(found), torch.cat(expected))


def require_same_weights(model: Any, exported: Any) -> None:
    """This holds for every input, and for the parts that no trial reaches."""
    theirs = exported.state_dict()
    for name, values in model.state_dict().items():
        if name not in theirs or not torch.equal(values, theirs[name].to(values.dtype)):
            raise Differs(f"its {name} has other values")
        report_progress()
