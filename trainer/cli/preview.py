"""command=preview: the first training samples as the model gets them. It loads no weights."""

import logging
from dataclasses import replace
from typing import Any

from trainer.assembly.data import build_source, open_split, target_kind
from trainer.assembly.loaders import build_loaders
from trainer.assembly.model import build_outline
from trainer.config.job import Job
from trainer.config.schema import require_int
from trainer.errors import UserError
from trainer.interfaces.model import give_tokenizer
from trainer.loader.preview import first_batch, preview
from trainer.protocols import DataInfo
from trainer.runtime.session import Session

log = logging.getLogger(__name__)


def run(job: Job, session: Session) -> int:
    batch, info = first_samples(job, session)
    if (text := preview(batch, info, target_kind(job.config))) is None:
        raise UserError("command=preview shows tokens, and these samples have no input_ids.")
    log.info("%s", text)
    return 0


def first_samples(job: Job, session: Session) -> tuple[Any, DataInfo]:
    config = job.config.for_inference({})
    whole = {**config.data, "val_fraction": 0} if "val_fraction" in config.data else config.data  # begin with row 1
    source = build_source(replace(job, config=replace(config, data=whole)))
    require_int("preview.samples", config.preview.samples, 1)
    info = source.describe({})
    outline = build_outline(job, info, is_known=job.saved is not None, with_tokenizer=True)
    give_tokenizer(info, outline)
    if info.tokenizer is None or not (split := open_split(source, "train", info)):
        raise UserError("command=preview needs data.train, and a model that has a tokenizer.")
    loader = build_loaders({"train": split}, config, info, session)["train"]
    return first_batch(loader, config.preview.samples), info
