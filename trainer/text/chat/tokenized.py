"""The datasets of data=chats."""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from trainer.errors import UserError
from trainer.formats.media import File
from trainer.images.decoder import decode_whole
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.split import BuiltInSplit
from trainer.protocols import UnreadableSample
from trainer.splits.limits import refuse_many_skipped
from trainer.splits.records import Records, RecordSamples
from trainer.splits.selection import Selection
from trainer.storage.arrays import ArrayWriter, MappedArrays
from trainer.text.chat.encoding import LEFT_OUT, Encoder, describe_counts
from trainer.text.chat.layouts import Example, lack_of
from trainer.text.chat.prompts import Question, prompt_of
from trainer.text.chat.vision import Sequence
from trainer.text.collation import PadCollator

log = logging.getLogger(__name__)

_ROWS_BETWEEN_REVIEWS = 1000


class SequenceCollator(PadCollator):
    """A batch of pairs has a row for each side: the first pair's chosen, then its rejected, and so on."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.tokenizing.tokenizer)
        self._vision = encoder.vision

    def __call__(self, samples: list[list[Sequence]]) -> Any:
        sequences = [_without_question(sequence) for sample in samples for sequence in sample]
        batch = self._vision.batch(sequences) if self._vision else super().__call__(sequences)
        if "question" in samples[0][0]:
            batch["questions"] = [sample[0]["question"] for sample in samples]
        return batch


def _without_question(sequence: Sequence) -> Sequence:
    return {name: value for name, value in sequence.items() if name != "question"}


def with_question(sample: list[Sequence], encoder: Encoder, name: str, example: Example, cells: str) -> list[Sequence]:
    """Add the sample's Question to its first sequence, or None if it has no prompt. `cells` is its row as JSON."""
    question = None
    if prompt := prompt_of(example, encoder.train_on):
        try:
            tokens = sample[0]["input_ids"] if prompt is example else np.array(encoder.prompt(prompt), np.int32)
        except BadSample as error:
            raise UserError(f"{name}: {error}") from None
        if 0 < len(tokens) < encoder.tokenizing.tokenizer.model_max_length:
            question = Question(name, np.array(tokens), json.dumps(prompt), cells)
    return [{**sample[0], "question": question}, *sample[1:]]


def write_samples(row: int, samples: list[list[Sequence]], writer: ArrayWriter, has_images: bool) -> None:
    for sample in samples:
        writer.add("rows", [row], np.int64)
        writer.add("lengths", [sum(each.get("length", len(each["input_ids"])) for each in sample)], np.int32)
        if has_images:
            writer.add_texts("texts", [sequence.get("text", "") for sequence in sample])
        if "margin" in sample[0]:
            writer.add("margins", [sample[0]["margin"]], np.float32)
        for name in ("input_ids", "labels"):
            writer.add_rows(name, [sequence[name].tolist() for sequence in sample], np.int32)


class ChatSamples(RecordSamples):
    """A row may have no sample, as when it is too long, or several, as a long text has."""

    def __init__(self, rows: Selection, records: Records, tokens: MappedArrays, encoder: Encoder) -> None:
        super().__init__(rows, records, tokens["rows"])
        self._encoder = encoder
        self._tokens = tokens
        self._width = len(tokens["input_ids ends"]) // len(tokens["rows"])
        self.collate_samples = SequenceCollator(encoder)
        self.media_bytes = tokens.facts.get("media bytes", 0)
        self.sample_lengths = tokens["lengths"][self.selection.rows]

    def __getitem__(self, index: int) -> list[Sequence]:
        number = self.row(index)
        first = number * self._width
        columns = {name: self._tokens.ragged(name) for name in ("input_ids", "labels")}
        places = range(first, first + self._width)
        sample: list[Sequence] = [{name: column[place] for name, column in columns.items()} for place in places]
        if "margins" in self._tokens:
            sample = [{**sequence, "margin": float(self._tokens["margins"][number])} for sequence in sample]
        if files := self._records.media(int(self._tokens["rows"][number])):
            return self._with_images(sample, places, files, self.sample_name(index))
        if len(self._records.columns.texts) == 1:  # the rows' cells were not kept
            return sample
        example, cells = self._records.texts(int(self._tokens["rows"][number]))
        return with_question(sample, self._encoder, self.sample_name(index), json.loads(example), cells)

    def _with_images(self, sample: list[Sequence], places: range, files: list[File], name: str) -> list[Sequence]:
        """A conversation that was cut after a turn goes without the later images."""
        assert self._encoder.vision
        counts = [len(self._encoder.vision.places(sequence["input_ids"])) for sequence in sample]
        try:
            images = list(map(decode_whole, files[: max(counts)]))
        except UnreadableSample as error:
            raise UnreadableSample(f"{name}: {error}") from None
        texts = map(self._tokens.ragged("texts").text, places)
        parts = zip(sample, texts, counts, strict=True)
        return [{**sequence, "text": text, "images": images[:count]} for sequence, text, count in parts]


class ChatStream(IterableDataset, BuiltInSplit):
    """Tokenises a stream's rows as they come, and reports those that it leaves out."""

    is_quick_to_read = True

    def __init__(
        self,
        key: str,
        rows: Any,
        read: Callable[[Any], tuple[Example, str | None]],
        encoder: Encoder,
        max_skipped: float,
    ) -> None:
        """`read` returns a row's example, and its cells as JSON if the samples are to have questions."""
        self._max_skipped = max_skipped
        self._key = key
        self._rows = rows
        self._read = read
        self._encoder = encoder
        self.collate_samples = SequenceCollator(encoder)

    def __iter__(self) -> Iterator[list[Sequence]]:
        encoder = self._encoder
        skipped = 0
        reported = 0
        encoder.counts.clear()
        number = 0
        for number, row in enumerate(self._rows, start=1):
            try:
                example, cells = self._read(row)
                lack = lack_of(example, encoder.train_on)
                samples = [] if lack else encoder(example)
            except BadSample as error:
                raise UserError(f"{self._key}, sample {number}: {error}") from None
            if cells is not None:
                name = f"{self._key}, sample {number}"
                samples = [with_question(sample, encoder, name, example, cells) for sample in samples]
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
