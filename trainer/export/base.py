"""Lets model.name be a run or a folder of adapters. The new run keeps that model, merged, in its own folder.

It can then continue when the other run has gone on training, or has been deleted.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

from trainer.config.job import Job
from trainer.config.jobs import local_jobs
from trainer.config.overrides import parse
from trainer.config.schema import is_hub_model
from trainer.engine.trained import load_trained, read_run_weights
from trainer.errors import UserError, first_line
from trainer.export.folder import export_folder, merged
from trainer.models.hub.files import Origin, quietly
from trainer.models.hub.learned import learned_by, read_learned, write_learned
from trainer.models.hub.vocabulary import resize_embeddings, with_size
from trainer.storage.files import replacing_folder
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def merge_base(job: Job) -> None:
    folder, model = job.folder, job.config.model
    if folder is None or not is_hub_model(model) or (folder.holds_run() and folder.base.is_dir()):
        return
    if not folder.holds_run():  # a start that failed may have left another model here
        shutil.rmtree(folder.base, ignore_errors=True)
    origin = Origin(str(model["name"]), None, bool(model.get("trust_remote_code")))
    if origin.is_run:
        (other,) = local_jobs(
            parse(["command=export", f"run.dir={origin.name}", "export.adapters=merged"]), origin.name
        )
        parts = load_trained(other, read_run_weights(other), with_task=False)
        earlier = read_learned(RunFolder(origin.name).base)
        learned = learned_by(parts.model, earlier) if hasattr(parts.model, "peft_config") else {}
        export_folder(other.config, parts, folder.base)
        write_learned(learned, folder.base)
    elif origin.adapted:
        try:
            with replacing_folder(folder.base) as aside, quietly():
                _merge_adapters(origin, origin.adapted, aside)
        except (OSError, ValueError, RuntimeError, KeyError, ImportError) as error:
            raise UserError(
                f"cannot load the adapters in model.name={origin.name}: {first_line(error)[:300]}"
            ) from None
        log.info("the adapters in %s are merged into %s, in %s/", origin.name, origin.adapted.name, folder.base)


def _merge_adapters(origin: Origin, base: Origin, target: Path) -> None:
    import peft
    import transformers

    kinds = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
    task: Any = peft.PeftConfig.from_pretrained(origin.name).task_type or "CAUSAL_LM"
    if not (kind := kinds.get(getattr(task, "value", task))):
        raise UserError(f"model.name={origin.name} has the adapters of a classifier. Merge them, or name their run.")
    published, trust = base.fetch(with_weights=True, is_known=True), {"trust_remote_code": origin.allows_code}
    # Merged into bfloat16 weights, most of a short fine-tune would be rounded away.
    model = getattr(transformers, kind).from_pretrained(published, dtype="float32", use_kernels=False, **trust)
    tokenizer = transformers.AutoTokenizer.from_pretrained(origin.with_tokenizer(published), **trust)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        resize_embeddings(model, with_size(model.config, len(tokenizer)))
    adapted = peft.PeftModel.from_pretrained(model, origin.name, torch_device="cpu")
    write_learned(learned_by(adapted, {}), target)
    merged(adapted).save_pretrained(target)
    tokenizer.save_pretrained(target)
