"""The inputs of command=predict. `trainer.data.inputs` reads them, and the core runs the model on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Row = dict[str, Any]  # of the output: what names an input, and what the model made of it


class BadSample(Exception):
    """Says what is wrong with a sample. Whoever catches it adds the sample's name."""


class RawInputs(Protocol):
    """Texts, conversations or a table's rows, which a task's `Predictor` turns into tokens by itself."""

    def __len__(self) -> int: ...

    def question(self, index: int) -> tuple[Any, Row]:
        """Return what `Predictor.ask` takes, and the first columns of its row."""


class SampleKeys(Protocol):
    """The keys of a dataset that is not indexed by numbers, such as the paths of images."""

    count: int

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Yield all keys in order, `size` at a time."""


@dataclass
class SampleInputs:
    """Inputs that a loader makes into batches for the model, as it does in evaluation."""

    dataset: Any
    columns: Callable[[Any], Row]  # given a sample's key, returns the first columns of its row
    keys: SampleKeys | None = None  # None: the numbers from 0
