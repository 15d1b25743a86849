"""data=text: words or characters for recurrent language models, cut into parallel streams."""

import functools
import logging
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config.schema import require, require_int
from trainer.errors import UserError, some
from trainer.formats.lines import END_OF_LINE, UNKNOWN, find_text_files
from trainer.interfaces.source import BuiltInSource
from trainer.interfaces.split import BuiltInSplit
from trainer.protocols import IGNORED_LABEL, DataInfo, Purpose, Resident
from trainer.splits.holdout import review_text, text_sample, text_spans
from trainer.storage.arrays import read_only_tensor
from trainer.text.words import Tokens, open_tokens

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 1 << 20


class Text(BuiltInSource):
    """The source of data=text. It makes a vocabulary from the training text."""

    def __init__(
        self,
        root: str,
        batch_size: int,
        level: str = "word",
        steps: int = 20,
        eval_streams: int = 32,
        max_vocabulary: int | None = None,
        min_count: int = 1,
        keep_blank_lines: bool | None = None,
        held_out_fraction: float = 0.05,
        cache_dir: str | None = None,
    ) -> None:
        require(level in ("word", "char"), "data.level", level, "word or char")
        for key, value in (("steps", steps), ("eval_streams", eval_streams), ("min_count", min_count)):
            require_int(f"data.{key}", value, 1)
        if max_vocabulary is not None:
            require_int("data.max_vocabulary", max_vocabulary, 3)
        in_range = isinstance(held_out_fraction, float) and 0 < held_out_fraction < 0.5
        require(in_range, "data.held_out_fraction", held_out_fraction, "a number between 0 and 0.5")
        self._level = level
        self._steps = steps
        self._streams = batch_size
        self._eval_streams = eval_streams
        self._max_vocabulary = max_vocabulary
        self._min_count = min_count
        self._held_out = held_out_fraction
        if keep_blank_lines is None:  # between words a blank line is only layout, but a character model should learn it
            keep_blank_lines = level == "char"
        self._files = find_text_files(Path(root))
        self._is_own_text = False
        self._holds_out = "train" in self._files and "val" not in self._files
        self._read = functools.cache(lambda path: open_tokens(path, level, keep_blank_lines, cache_dir))

    def _tokens(self, split: str) -> Tokens | None:
        files = self._files
        held_out = [name for name in ("val", "test") if name not in files]
        if not self._holds_out or split not in ("train", *held_out):
            return self._read(files[split]) if split in files else None
        whole = self._read(files["train"])
        spans = text_spans(len(whole.text), self._held_out, 1, held_out)
        if spans["train"][1] < 1:
            raise UserError(f"{files['train']} has only {len(whole.text)} tokens, too few to split. Give it more text.")
        return whole.part(*spans[split])

    def remember(self) -> dict[str, Any] | None:
        if not self._holds_out or (training := self._tokens("train")) is None:
            return None
        trained = len(training.text)
        sample = text_sample(training.text, trained)
        return {"file": str(self._files["train"]), "checksum": training.checksum, "trained": trained, "sample": sample}

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        if "checksum" in record and (now := self.remember()):
            self._is_own_text = now["checksum"] == record["checksum"]
            review_text(record, now, "checksum", self._read(self._files["train"]).text, purpose)

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        if (training := self._tokens("train")) is None:
            raise UserError(f"there is no training text beside {some(self._files.values())}. Add a train.txt.")
        words = training.words
        counts = training.counts
        frequent = [words[number] for number in np.argsort(-counts, kind="stable") if counts[number] >= self._min_count]
        vocabulary = list(dict.fromkeys([END_OF_LINE, UNKNOWN, *frequent]))[: self._max_vocabulary]
        return DataInfo(vocabulary=vocabulary, input_shape=[self._steps], preprocessing={"level": self._level})

    def open(self, split: str, info: DataInfo) -> "Streams | None":
        found = self._tokens(split)
        return self._streams_of(found, split, info) if found else None

    def open_whole(self, info: DataInfo) -> "Streams | None":
        """Open all of a single text file, unless it is the one that the run was trained on."""
        whole = list(self._files) == ["train"] and not self._is_own_text
        return self._streams_of(self._read(self._files["train"]), "val", info) if whole else None

    def _streams_of(self, found: Tokens, split: str, info: DataInfo) -> "Streams":
        if not info.vocabulary or info.preprocessing.get("level") != self._level:
            raise UserError(
                f"these weights have no vocabulary of data.level={self._level}. Use the data that they were made for."
            )
        words = found.words
        text = found.text
        numbers = {word: number for number, word in enumerate(info.vocabulary)}
        translation = np.array([numbers.get(word, numbers[UNKNOWN]) for word in words], np.int32)
        unknown = int(found.counts[[word not in numbers for word in words]].sum())
        log.info(f"{split}: {len(text):,} tokens, {unknown:,} of them outside the vocabulary of {len(numbers):,}")
        streams = self._streams if split == "train" else self._eval_streams
        return Streams(text, translation, first_input=numbers[END_OF_LINE], stream_count=streams, steps=self._steps)


class Streams(BuiltInSplit):
    """Sample i is a window of stream i % stream_count. Each token is a target exactly once, and padding is ignored."""

    def __init__(
        self, text: np.ndarray, translation: np.ndarray, first_input: int, stream_count: int, steps: int
    ) -> None:
        """`translation` maps the numbers in `text` to those of the vocabulary, so the text need not be copied."""
        self.stream_count = stream_count
        self.token_count = len(text)
        self._first_input = first_input
        self._steps = steps
        self._length = -(-len(text) // stream_count)
        self._tensors = [read_only_tensor(text), torch.from_numpy(translation).long(), torch.arange(-1, steps)]

    def text_checksum(self) -> int:
        text = self._tensors[0].numpy()
        return zlib.crc32(text[:: len(text) // _CHECKED_TOKENS + 1].tobytes())

    def __len__(self) -> int:
        return self.stream_count * -(-self._length // self._steps)

    def __getitem__(self, index: Any) -> list[Tensor]:
        indices = torch.as_tensor(index)
        return self._take(self._tensors, indices, indices)

    def as_tensors(self) -> Resident:
        return Resident(self._tensors, self._take)

    def _take(self, tensors: Sequence[Tensor], indices: Tensor, seeds: Tensor) -> list[Tensor]:
        text, translation, offsets = tensors
        indices = indices.unsqueeze(-1)
        # Read one token more than the window holds, as each input is the token before its target.
        in_stream = indices // self.stream_count * self._steps + offsets
        places = indices % self.stream_count * self._length + in_stream
        tokens = translation[text[places.clamp(0, self.token_count - 1)]]
        padding = ((in_stream >= self._length) | (places >= self.token_count))[..., 1:]
        inputs = tokens[..., :-1].masked_fill(padding | (places[..., :-1] < 0), self._first_input)
        return [inputs, tokens[..., 1:].masked_fill(padding, IGNORED_LABEL)]
