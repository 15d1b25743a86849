"""Users' own map-style datasets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from trainer.errors import UserError
from trainer.protocols import DataInfo


@dataclass
class Datasets:
    train: Any
    val: Any = None
    test: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    root: str | None = None  # for the datasets' arguments to refer to, as ${data.root}

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        dataset = self.train
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        classes, preprocessing = getattr(dataset, "classes", None), getattr(dataset, "preprocessing", None)
        if isinstance(classes, int):
            classes = range(classes)
        return DataInfo(
            classes=[str(name) for name in classes] if isinstance(classes, list | tuple | range) else None,
            preprocessing=dict(preprocessing) if isinstance(preprocessing, Mapping) else {},
        )

    def open(self, split: str, info: DataInfo) -> Any:
        dataset = getattr(self, split)
        if isinstance(dataset, str | int | float):
            raise UserError(f"data.{split}={dataset} is not a dataset. Set data.{split}._target_=module.Name.")
        usable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        return _Collated(dataset, self.collate) if self.collate and usable else dataset


@dataclass
class _Collated:
    dataset: Any
    collate_samples: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name in ("sample_weights", "stream_count", "finish_on_device", "sample_name"):
            return getattr(self.dataset, name)
        raise AttributeError(name)
