"""What the core can ask of a data source, beyond `trainer.protocols.DataSource`.

A source gets the keys of its YAML file as arguments. The core itself reads only `workers`, `decode` and `mix`, and
looks at `train`, `val`, `test` and `root` for named sets and for the files' permissions.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from trainer.config.options import is_built_in
from trainer.config.schema import SPLITS, require
from trainer.config.targets import locate
from trainer.errors import UserError
from trainer.protocols import DataInfo, DataSource, Purpose

USUAL_TEXT_LENGTH = 512  # of the windows of a text, which lose nothing of it
USUAL_CHAT_LENGTH = 4096


@dataclass(frozen=True)
class SourceTraits:
    """What must be known of a source before it is built, or on a machine that does not have its files."""

    usual_length: int = USUAL_TEXT_LENGTH  # the tokens that memory is planned for if data.max_length is null
    # Its samples are conversations or preference pairs. It can describe them, and so name their template, with no data.
    gives_chats: bool = False
    wraps_datasets: bool = False  # the user's code reads the samples


class BuiltInSource(ABC):
    """The base of the sources in `trainer.data`. A subclass needs only `describe` and `open`."""

    traits: ClassVar[SourceTraits] = SourceTraits()

    @abstractmethod
    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        """Describe the training data. `preferred` is the preprocessing that the model asks for."""

    @abstractmethod
    def open(self, split: str, info: DataInfo) -> Any:
        """Return one of `split_names` as a dataset or a stream, or None if the data has no such split."""

    @property
    def split_names(self) -> Sequence[str]:
        return SPLITS

    def remember(self) -> dict[str, Any] | None:
        """Return what was held out of the training data, as tensors and plain values. Each checkpoint stores it."""
        return None

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        """Take back what `remember` returned. This comes before `describe`."""
        return None

    def open_whole(self, info: DataInfo) -> Any:
        """Return all samples that were never trained on, for command=evaluate, or None on the run's own data."""
        return None

    def open_dataset(self, dataset: Any, info: DataInfo) -> Any:
        """Read the rows of a caller's dataset as those of a file. Only a source that `gives_chats` is asked."""
        return dataset

    def keep_questions(self) -> None:
        """Have each batch bring its `questions`: the prompts, with the cells of their rows. This comes first of all."""
        raise UserError("this task has the model answer prompts, and so needs data=chats. Start from experiment=sft.")

    def is_given(self, split: str) -> bool:
        """Whether the user has named data for this split. Only a source with a key for each split is asked."""
        return True

    def review_overlap(self, split: str, other: "BuiltInSource", key: str) -> None:
        """Refuse training samples that are also in split `key` of `other`, which is of this class.

        Messages call that split `split`.
        """
        return None


class UsersSource(BuiltInSource):
    """Gives a user's own source the defaults for those optional methods of `DataSource` that it lacks."""

    def __init__(self, source: DataSource) -> None:
        self._source = source

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        return self._source.describe(preferred)

    def open(self, split: str, info: DataInfo) -> Any:
        return self._source.open(split, info)

    def remember(self) -> dict[str, Any] | None:
        return self._call_if_present("remember")

    def recall(self, record: dict[str, Any], purpose: Purpose) -> None:
        self._call_if_present("recall", record, purpose)

    def open_whole(self, info: DataInfo) -> Any:
        return self._call_if_present("open_whole", info)

    def _call_if_present(self, name: str, *arguments: Any) -> Any:
        method = getattr(self._source, name, None)
        return None if method is None else method(*arguments)


def source_traits(data: Mapping[str, Any]) -> SourceTraits:
    """Return the traits of the source that the config's `data` names, without building it."""
    with suppress(UserError):  # a run can predict where its user's source cannot be imported
        target = locate("data", data.get("_target_"))
        if isinstance(target, type) and issubclass(target, BuiltInSource):
            return target.traits
    return SourceTraits() if is_built_in(data) else SourceTraits(usual_length=USUAL_CHAT_LENGTH)


def require_switches(**values: object) -> None:
    """Refuse any of these data keys that is not true or false."""
    for key, value in values.items():
        require(isinstance(value, bool), f"data.{key}", value, "true or false")
