"""Has a model's own processor prepare the images of chats.

A processor turns each image's token into many, after the template. So the answers are found in the tokens as the
template gives them, and their labels are carried over to the processor's.
"""

import functools
import math
from collections.abc import Sequence as Many
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.compat.transformers import estimated_image_tokens
from trainer.errors import UserError, first_line
from trainer.interfaces.data_inputs import BadSample
from trainer.protocols import IGNORED_LABEL

# input_ids and maybe labels. One with images also has its `text` and its `length`, and in a batch its `images`.
Sequence = dict[str, Any]

_EDGE = 2  # so many tokens beside an image may join with those that the processor adds, as line breaks do
_TRIAL_SIZE = (224, 224)


class Vision:
    """A processor of images and text, with what trials on blank images have shown of it."""

    def __init__(self, processor: Any) -> None:
        if not getattr(processor, "image_token", None):
            raise UserError(f"this model's {type(processor).__name__} has no token for an image. Choose another model.")
        self.processor = processor
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        self.most_bytes = 0  # of the tensors that one of the tried images has become
        self._mark = str(processor.image_token)
        self._token = processor.tokenizer.convert_tokens_to_ids(self._mark)
        self._growths: dict[Any, int] = {}

    def places(self, tokens: Many[int] | np.ndarray) -> np.ndarray:
        """Return where the images are among a template's tokens."""
        return np.flatnonzero(np.asarray(tokens) == self._token)

    def growth(self, size: tuple[int, int]) -> int:
        """Return how many tokens an image adds. Processing one takes long, so one stands for all that are alike."""
        width, height = size
        shape = round(4 * math.log2(width / height))
        kind = estimated_image_tokens(self.processor, height, width) or size, shape
        if kind not in self._growths:
            made = self._blank(size)
            self._growths[kind] = made["input_ids"].shape[1] - 1
            self.most_bytes = max(self.most_bytes, sum(getattr(each, "nbytes", 0) for each in made.values()))
        return self._growths[kind]

    def _blank(self, size: tuple[int, int]) -> dict[str, Any]:
        try:
            return self._process([self._mark], [[Image.new("RGB", size)]], adds_opening=False)
        except (ValueError, RuntimeError) as error:
            raise BadSample(
                f"the model's processor refuses its image of {size[0]} x {size[1]} ({first_line(error)[:200]})."
            ) from None

    def _process(self, texts: list[str], images: list[list[Image.Image]], adds_opening: bool) -> dict[str, Any]:
        options = {"padding": True, "add_special_tokens": adds_opening, "return_tensors": "pt"}
        return dict(self.processor(text=texts, images=images, **options))

    @functools.cached_property
    def _of_a_token(self) -> dict[str, Tensor]:
        """A zero for each input that has an entry for each token, such as the tokens' types."""
        made = self._blank(_TRIAL_SIZE)
        shape = made["input_ids"].shape
        tensors = {name: each for name, each in made.items() if isinstance(each, Tensor)}
        return {name: torch.zeros_like(each[0, 0]) for name, each in tensors.items() if each.shape[:2] == shape}

    def batch(self, sequences: list[Sequence], side: str = "right", filler: int = 0) -> dict[str, Any]:
        """The images' tensors have no common first axis, so the processor gets all at once, and none is sliced."""
        shown = [sequence for sequence in sequences if sequence.get("images")]
        made: dict[str, Any] = {}
        if shown:
            texts = [sequence["text"] for sequence in shown]
            begins = self.processor.tokenizer.bos_token
            is_opened = bool(begins) and texts[0].startswith(begins)
            made = self._process(texts, [sequence["images"] for sequence in shown], adds_opening=not is_opened)
        processed = (self._row_of(made, number) for number in range(len(shown)))
        rows = [next(processed) if each.get("images") else self._text_row(each["input_ids"]) for each in sequences]
        fillers = {"input_ids": filler, "labels": IGNORED_LABEL}
        for row, sequence in zip(rows, sequences, strict=True):
            if "labels" in sequence:
                row["labels"] = torch.from_numpy(self._carried_labels(sequence, row["input_ids"].numpy()))
        padded = {name: pad_sequence([row[name] for row in rows], True, fillers.get(name, 0), side) for name in rows[0]}
        return made | padded

    def _row_of(self, made: dict[str, Any], number: int) -> dict[str, Tensor]:
        is_real = made["attention_mask"][number].bool()
        return {name: made[name][number][is_real] for name in self._of_a_token}

    def _text_row(self, tokens: Any) -> dict[str, Tensor]:
        row = {name: zero.expand(len(tokens), *zero.shape) for name, zero in self._of_a_token.items()}
        ids = torch.from_numpy(np.array(tokens, np.int64))
        return row | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _carried_labels(self, sequence: Sequence, processed: np.ndarray) -> np.ndarray:
        """Find each stretch between two images among the processor's tokens, and give it its labels there."""
        tokens = sequence["input_ids"]
        labels = sequence["labels"]
        if not sequence.get("images"):
            return labels.astype(np.int64)
        carried = np.full(len(processed), IGNORED_LABEL, np.int64)
        images = self.places(tokens)
        done = 0
        for start, stop in zip([0, *(images + 1)], [*images, len(tokens)], strict=True):
            scored = start + np.flatnonzero(labels[start:stop] != IGNORED_LABEL)
            first = min([start + _EDGE, *scored[:1]])
            end = max([stop - _EDGE, *(scored[-1:] + 1)])
            if first < end:
                place = done + _find(tokens[first:end], processed[done:])
                done = place + end - first
                carried[place:done] = labels[first:end]
        return carried


def _find(stretch: np.ndarray, tokens: np.ndarray) -> int:
    for place in np.flatnonzero(tokens == stretch[0]):
        if np.array_equal(tokens[place : place + len(stretch)], stretch):
            return int(place)
    raise UserError(
        "the model's processor changes a chat's text beyond its images, so the answers cannot be found among its "
        "tokens. Choose another model."
    )
