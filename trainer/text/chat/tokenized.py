"""The datasets of data=chats."""

import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from trainer.errors import UserError
from trainer.interfaces.data_inputs import BadSample
from trainer.splits.limits import refuse_many_skipped
from trainer.splits.records import Records, RecordSamples
from trainer.splits.selection import Selection
from trainer.storage.arrays import ArrayWriter, MappedArrays
from trainer.text.chat.encoding import LEFT_OUT, Encoder, Sequence, describe_counts
from trainer.text.chat.layouts import Example, lack_of
from trainer.text.collation import PadCollator

log = logging.getLogger(__name__)

_ROWS_BETWEEN_REVIEWS = 1000


class SequenceCollator(PadCollator):
    """A batch of pairs has a row for each side: the first pair's chosen, then its rejected, and so on."""

    def __call__(self, samples: list[list[Sequence]]) -> Any:
        return super().__call__([sequence for sample in samples for sequence in sample])


def write_samples(row: int, samples: list[list[Sequence]], writer: ArrayWriter) -> None:
    for sample in samples:
        writer.add("rows", [row], np.int64)
        writer.add("lengths", [sum(len(sequence["input_ids"]) for sequence in sample)], np.int32)
        for name in ("input_ids", "labels"):
            writer.add_rows(name, [sequence[name].tolist() for sequence in sample], np.int32)


class ChatSamples(RecordSamples):
    """A row may have no sample, as when it is too long, or several, as a long text has."""

    def __init__(self, rows: Selection, records: Records, tokens: MappedArrays, tokenizer: Any) -> None:
        super().__init__(rows, records, tokens["rows"])
        self._tokens = tokens
        self._width = len(tokens["input_ids ends"]) // len(tokens["rows"])
        self.collate_samples = SequenceCollator(tokenizer)
        self.sample_lengths = tokens["lengths"][self.selection.rows]

    def __getitem__(self, index: int) -> list[Sequence]:
        first = self.row(index) * self._width
        columns = {name: self._tokens.ragged(name) for name in ("input_ids", "labels")}
        return [{name: column[n] for name, column in columns.items()} for n in range(first, first + self._width)]


class ChatStream(IterableDataset):
    """Tokenises a stream's rows as they come, and reports those that it leaves out."""

    def __init__(
        self, key: str, rows: Any, read: Callable[[Any], Example], encoder: Encoder, max_skipped: float
    ) -> None:
        self._max_skipped = max_skipped
        self._key = key
        self._rows = rows
        self._read = read
        self._encoder = encoder
        self.collate_samples = SequenceCollator(encoder.tokenizing.tokenizer)

    def __iter__(self) -> Iterator[list[Sequence]]:
        encoder = self._encoder
        skipped = 0
        reported = 0
        encoder.counts.clear()
        number = 0
        for number, row in enumerate(self._rows, start=1):
            try:
                example = self._read(row)
                lack = lack_of(example, encoder.train_on)
                samples = [] if lack else encoder(example)
            except BadSample as error:
                raise UserError(f"{self._key}, sample {number}: {error}") from None
            skipped += bool(lack)
            if (affected := skipped + encoder.counts.total()) >= max(10 * reported, 1):  # a stream may never end
                self._report(number, skipped)
                reported = affected
            if number % _ROWS_BETWEEN_REVIEWS == 0:
                self._review(number, skipped)
            yield from samples
        self._review(number, skipped)
        if skipped + encoder.counts.total() > reported:
            self._report(number, skipped)

    def _review(self, read: int, skipped: int) -> None:
        too_long = self._encoder.counts[LEFT_OUT]
        why = f"{skipped} have nothing to learn from, and {too_long} do not fit in data.max_length"
        refuse_many_skipped(
            self._key,
            count=skipped + too_long,
            total=read,
            share=self._max_skipped,
            why=why,
            remedy="Filter the stream",
        )

    def _report(self, read: int, skipped: int) -> None:
        findings = describe_counts(self._encoder.counts, self._encoder.tokenizing.max_length)
        if skipped:
            findings.append(f"{skipped} skipped, with nothing to learn from")
        log.warning("of the first %d samples in %s, there are %s", read, self._key, "; ".join(findings))

    def __copy__(self) -> "ChatStream":
        return ChatStream(
            self._key, copy.copy(self._rows), read=self._read, encoder=self._encoder, max_skipped=self._max_skipped
        )

    def __getattr__(self, name: str) -> Any:
        if name in ("set_epoch", "state_dict", "load_state_dict"):
            return getattr(self._rows, name)
        raise AttributeError(name)
