"""Lets model.name be a run or a folder of adapters. The new run keeps that model, merged, in its own folder.

It can then continue when the other run has gone on training, or has been deleted.
"""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainer.assembly.for_inference import load_trained, read_run_weights
from trainer.compat.peft import has_adapters
from trainer.compat.transformers import quietly
from trainer.config.job import Job
from trainer.config.jobs import local_jobs
from trainer.config.options import is_hub_model, is_option
from trainer.config.overrides import parse
from trainer.config.schema import flatten
from trainer.errors import UserError, first_line
from trainer.export.adapters import merged
from trainer.export.folder import export_folder
from trainer.given import TARGET
from trainer.models.hub.heads import can_see
from trainer.models.hub.learned import Lineage, learned_by, lineage_of, read_learned, write_learned
from trainer.models.hub.origin import Origin
from trainer.models.hub.pretrained import merged_base_of
from trainer.models.hub.vocabulary import resize_embeddings, with_size
from trainer.storage.files import replacing_folder
from trainer.storage.model_files import KEPT, copy_side_files

log = logging.getLogger(__name__)

_BUILDER = "trainer.models.hub.building.transformers_model"
_TABLE = "trainer.data.table.Table"


def merge_base(job: Job) -> None:
    folder = job.folder
    model = job.config.model
    if folder is None or not is_hub_model(model):
        return
    is_same_start = job.saved is not None and job.saved["model"].get("name") == model["name"]
    if folder.step_files() or (is_same_start and (folder.base / "config.json").exists()):
        return
    shutil.rmtree(folder.base, ignore_errors=True)  # a start that failed may have left another model here
    origin = Origin(str(model["name"]), None, bool(model.get("trust_remote_code")))
    if origin.is_run:
        _merge_run(origin, folder.base)
    elif origin.adapted:
        try:
            with replacing_folder(folder.base) as aside, quietly():
                _merge_adapters(origin, origin.adapted, aside)
        except (OSError, ValueError, RuntimeError, KeyError, ImportError) as error:
            raise UserError(
                f"cannot load the adapters in model.name={origin.name}: {first_line(error)[:300]}"
            ) from None
        log.info("the adapters in %s are merged into %s, in %s/", origin.name, origin.adapted.name, folder.base)


def _merge_run(origin: Origin, target: Path) -> None:
    other = _without_its_code(origin)
    parts = load_trained(other, read_run_weights(other), with_task=False)
    model: Any = parts.model
    learned = learned_by(model, read_learned(merged_base_of(model))) if has_adapters(model) else {}
    lineage = lineage_of(model) if has_adapters(model) else None
    export_folder(other, parts, target)
    write_learned(learned, target)
    if lineage:
        lineage.write(target)


def _without_its_code(origin: Origin) -> Job:
    """Return the job that exports the run. Its config may name any code, and only the caller can allow that."""
    words = ["command=export", f"run.dir={origin.name}", "export.adapters=merged", "export.dtype=float32"]
    (job,) = local_jobs(parse(words), origin.name)
    if origin.allows_code:
        return job
    model = job.config.model
    names_code = model["_target_"] != _BUILDER or any("_target_" in key for key in flatten(model).keys() - {"_target_"})
    if names_code or (model.get("trust_remote_code") and any(Path(origin.name, KEPT).glob("*.py"))):
        raise UserError(f"{origin.name} brings code of its own. If you trust it, set model.trust_remote_code=true.")
    model = {**model, "trust_remote_code": False, "use_kernels": False, "attention": None}
    # Its task and its data are never built. They would be imported only to ask what the model predicts.
    task = job.config.task
    data = job.config.data
    if origin.target_kind:
        data = {**data, "_target_": _TABLE, "target_kind": origin.target_kind}
    if not is_option("task", task):
        task = {"_target_": TARGET}
    return replace(job, config=replace(job.config, model=model, task=task, data=data))


def _merge_adapters(origin: Origin, base: Origin, target: Path) -> None:
    import peft
    import transformers

    kinds = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
    task: Any = peft.PeftConfig.from_pretrained(origin.name).task_type or "CAUSAL_LM"
    if not (kind := kinds.get(getattr(task, "value", task))):
        raise UserError(f"model.name={origin.name} has the adapters of a classifier. Merge them, or name their run.")
    published = base.fetch(with_weights=True, is_known=True)
    trust = {"trust_remote_code": origin.allows_code}
    config = transformers.AutoConfig.from_pretrained(published, **trust)
    is_for_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if can_see(config) and (not is_for_text or any(Path(origin.name).glob("*processor_config.json"))):
        kind = "AutoModelForImageTextToText"
    # Merged into bfloat16 weights, most of a short fine-tune would be rounded away.
    model = getattr(transformers, kind).from_pretrained(published, dtype="float32", use_kernels=False, **trust)
    tokenizer = transformers.AutoTokenizer.from_pretrained(origin.with_tokenizer(published), **trust)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        resize_embeddings(model, with_size(model.config, len(tokenizer)))
    adapted = peft.PeftModel.from_pretrained(model, origin.name, torch_device="cpu")
    write_learned(learned_by(adapted, {}), target)
    rows = getattr(adapted.active_peft_config, "trainable_token_indices", None) or []
    tokens = sorted({token for some in rows.values() for token in some} if isinstance(rows, dict) else rows)
    Lineage(os.path.abspath(base.name) if base.is_local else base.name, base.revision, tokens).write(target)
    merged(adapted).save_pretrained(target)
    tokenizer.save_pretrained(target)
    for file in Path(origin.name).glob("*processor_config.json"):
        shutil.copyfile(file, target / file.name)
    copy_side_files(published, target, origin.allows_code)
