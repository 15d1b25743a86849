"""Exports a model as a folder for its own library, and checks it there before putting it in place."""

import logging
import math
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trainer.assembly.for_inference import Trained
from trainer.compat import remove_child
from trainer.compat.peft import bare_model, has_adapters
from trainer.compat.transformers import is_transformers_model, quietly, save_every_weight
from trainer.config.job import Job
from trainer.config.options import is_built_in
from trainer.errors import UserError, first_line
from trainer.export import adapters, timm_folder
from trainer.export.answers import Differs, Trial, compare_vectors, difference, require_same_weights
from trainer.export.card import write_card
from trainer.export.formats import TOLERANCE
from trainer.export.memory import opened_wide, widen
from trainer.export.opening import opening_code
from trainer.export.rounding import dtype_of, narrowed, round_weights
from trainer.models.hub.learned import Lineage
from trainer.models.hub.pictures import processor_for
from trainer.models.hub.pretrained import pretrained_of
from trainer.models.hub.sentence_head import SentenceHead
from trainer.storage.files import replacing_folder, write_json
from trainer.storage.model_files import KEPT, copy_side_files
from trainer.tasks.embeddings import Embeddings
from trainer.tasks.seq2seq import Seq2Seq
from trainer.tasks.speech import SpeechToText, most_new_tokens
from trainer.text.prompts import prompts_for
from trainer.text.tokenizer import Tokenizing

log = logging.getLogger(__name__)

DESCRIPTION = "ddp_trainer.json"
# Adapters may change the output by less than the usual tolerance, so the check goes by their change too.
_SHARE_OF_LEARNED = 0.02
_ROUNDING = 2e-5
_SHARD_SIZE = "2GB"  # safetensors holds a whole file in memory as it writes


def export_folder(job: Job, parts: Trained, output: Path) -> None:
    model = parts.model
    if not is_transformers_model(model) and not timm_folder.is_timm_model(model):
        raise UserError(
            f"output={output}/ is a folder, which needs a model of transformers or timm. Name a .pt2, .onnx or "
            ".safetensors file."
        )
    if job.config.export.adapters == "alone" and not has_adapters(model):
        raise UserError("export.adapters=alone needs a run with model.lora_rank. Leave it out.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing_folder(output) as aside, _checking():
        if is_transformers_model(model):
            distance = _TransformersExport(job, parts, aside).write()
        else:
            distance = timm_folder.write(job, parts, aside)
        description = parts.info.as_plain_values()
        if prefix := job.config.data.get("prefix"):
            description["prefix"] = prefix
        write_json(aside / DESCRIPTION, {**description, "files": sorted(os.listdir(aside))})
        for file in aside.rglob("*.safetensors"):  # safetensors makes them unreadable for others, such as a server
            shutil.copymode(aside / DESCRIPTION, file)
    if distance is None:
        log.info("exported %s/; loaded again, it has the model's weights. Only your task can make its inputs.", output)
    else:
        log.info("exported %s/; loaded again by its library, it differs from the model by %.2g", output, distance)


@contextmanager
def _checking() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            yield
        except Differs as error:
            raise UserError(f"the export was not kept, since {error}.") from None


class _TransformersExport:
    """One export of a transformers model, which is changed on the way."""

    def __init__(self, job: Job, parts: Trained, folder: Path) -> None:
        self._job = job
        self._parts = parts
        self._folder = folder
        self._model: Any = parts.model.eval()
        self._hub = pretrained_of(self._model)
        self._allows_code = bool(self._hub and self._hub.origin.allows_code)
        self._is_alone = job.config.export.adapters == "alone"
        self._limit = TOLERANCE
        kept = job.folder.path / KEPT if job.folder else None
        self._side_files = kept if kept and kept.is_dir() else None
        if self._hub:
            self._side_files = self._hub.folder
        self._head: SentenceHead | None = getattr(self._model, "sentence_head", None)
        if isinstance(parts.task.source, Embeddings):
            self._head = parts.task.source.head_of(self._model)
        elif self._head:
            self._head.pool_by(job.config.task.get("pooling"))

    def write(self) -> float | None:
        """Return how far the export's outputs are from the model's, or None if no input can be made for it."""
        base = adapters.base_under(self._model) if self._is_alone else None
        if self._is_alone and self._head and list(self._head.parameters()):
            raise UserError("this model's Dense layer is trained in full. Leave out export.adapters=alone.")
        with quietly():
            widen(self._model, self._folder.parent)
            trial = self._trial()
            if has_adapters(self._model):
                self._settle_adapters(trial)
            self._settle_generation()
            parameters = [p for p in self._model.parameters() if p.requires_grad or not self._is_alone]
            round_weights(self._job, self._parts, self._model, parameters)
            remove_child(self._model, "sentence_head")  # it is saved in folders of its own
            with narrowed(parameters, dtype_of(self._job)):
                if base:
                    adapters.save_alone(self._model, base, self._folder)
                else:
                    save_every_weight(self._model)  # they may have been trained, or rounded
                    self._model.save_pretrained(self._folder, max_shard_size=_SHARD_SIZE)
            self._save_the_rest(trial)
            self._write_card(base)
            try:
                distance = self._compare(trial, base)
            except (ValueError, RuntimeError, KeyError) as error:
                raise Differs(f"it cannot be loaded: {first_line(error)[:300]}") from None
        self._require_near(distance)
        return distance if trial.batches else None

    def _trial(self) -> Trial:
        import transformers

        info = self._parts.info
        data = self._job.config.data
        tokenizer = info.tokenizer
        if tokenizer is None and not self._hub and self._side_files and any(self._side_files.glob("tokenizer*")):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._side_files, trust_remote_code=False)
        if info.tokenizer is not None and "max_length" in data and not self._model.can_generate():
            # So that truncation=True cuts where training did.
            tokenizer.model_max_length = Tokenizing.of(info, data["max_length"]).max_length
        images = info.preprocessing if is_built_in(data) and "size" in info.preprocessing else {}
        trust = {"trust_remote_code": self._allows_code}
        return Trial(
            self._model,
            tokenizer,
            preprocessing=images,
            input_shape=info.input_shape,
            side_files=self._side_files,
            trust=trust,
            processor=info.processor,
        )

    def _settle_adapters(self, trial: Trial) -> None:
        expected = trial.outputs(self._model)
        with self._model.disable_adapter():
            learned = difference(trial.outputs(self._model), expected)
        if dtype_of(self._job) == torch.float32 or not self._is_alone:
            self._limit = min(TOLERANCE, max(_SHARE_OF_LEARNED * learned, _ROUNDING))
        if self._is_alone:
            return
        if self._model.active_peft_config.is_prompt_learning:
            raise UserError("a learned prompt cannot be merged into its base. Set export.adapters=alone.")
        self._model = trial.model = adapters.merged(self._model)
        if self._head:
            self._model.sentence_head = self._head
        self._require_near(difference(trial.outputs(self._model), expected), ". Try export.adapters=alone")

    def _settle_generation(self) -> None:
        """Let a translator or a speech model generate as command=predict does, with no further argument."""
        config = self._job.config
        if isinstance(self._parts.task.source, SpeechToText):
            generation = bare_model(self._model).generation_config
            generation.max_new_tokens = most_new_tokens(self._parts.info.tokenizer, config.predict.tokens)
            generation.num_beams = config.task["beams"]
        if isinstance(self._parts.task.source, Seq2Seq):
            generation = bare_model(self._model).generation_config
            generation.max_new_tokens = min(config.predict.tokens, self._parts.info.tokenizer.model_max_length - 1)
            generation.max_length = None
            generation.num_beams = config.task.get("beams") or generation.num_beams
            generation.do_sample = bool(config.predict.temperature)
            unused = [] if generation.do_sample else ["temperature", "top_k", "top_p"]
            unused += [] if (generation.num_beams or 1) > 1 else ["length_penalty", "early_stopping"]
            generation.temperature = config.predict.temperature
            for name in unused:  # transformers refuses to save settings that have no effect
                setattr(generation, name, None)

    def _save_the_rest(self, trial: Trial) -> None:
        folder = self._folder
        hub = self._hub
        if self._is_alone and self._model.can_generate():
            self._model.generation_config.save_pretrained(folder)
        if trial.preprocessing:
            processor_for(trial.preprocessing, self._image_processor()).save_pretrained(folder)
        elif hub:
            for part in hub.processors_to_save():
                part.save_pretrained(folder)
        elif self._parts.info.processor is not None:
            self._parts.info.processor.save_pretrained(folder)
        elif trial.tokenizer is not None:
            trial.tokenizer.save_pretrained(folder)
        if self._side_files:
            copy_side_files(self._side_files, folder, self._allows_code, not (hub and hub.has_other_tokenizer))
        if self._is_alone:
            (folder / "config.json").unlink(missing_ok=True)  # or the folder would pass for a whole model
        if self._head:
            self._head.save(folder, self._prompts(trial), trial.tokenizer.model_max_length)
        else:
            (folder / "modules.json").unlink(missing_ok=True)  # the base's, whose weights no longer embed texts

    def _write_card(self, base: Lineage | None) -> None:
        library = "sentence-transformers" if self._head else "transformers"
        name = self._hub.origin.name if self._hub else self._model.config.name_or_path
        code = None
        if base:
            library = "peft"
            name = base.name
            code = opening_code(self._model, base, self._folder, self._allows_code)
        published = name if name and adapters.public_name(name) == name else None
        step = self._parts.checkpoint.get("step")
        write_card(self._folder, self._job, library, base=published, step=step, code=code)

    def _image_processor(self) -> Any:
        import transformers

        if self._hub:
            return self._hub.processor
        is_there = self._side_files and (self._side_files / "preprocessor_config.json").exists()
        return transformers.AutoImageProcessor.from_pretrained(self._side_files) if is_there else None

    def _prompts(self, trial: Trial) -> dict[str, str]:
        data = self._job.config.data
        return prompts_for(trial.tokenizer, data.get("query_prompt"), data.get("document_prompt"))

    def _compare(self, trial: Trial, base: Lineage | None) -> float:
        if base:
            return trial.compare(
                adapters.opened_alone(self._model, base, self._folder, self._allows_code), self._folder
            )
        maker = self._hub.auto_class if self._hub else type(self._model)
        exported = opened_wide(maker, self._folder, self._folder.parent, **trial.trust)
        require_same_weights(self._model, exported)
        if self._head:
            return compare_vectors(trial, self._head, self._prompts(trial), self._folder)
        return trial.compare(exported, self._folder)

    def _require_near(self, distance: float, remedy: str = "") -> None:
        if math.isnan(distance) or distance > self._limit:
            if self._is_alone and not remedy:
                remedy = ". Leave out export.adapters=alone"
            raise Differs(f"it differs from the model by {distance:.2g} of its output{remedy}")
