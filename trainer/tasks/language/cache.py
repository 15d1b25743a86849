"""A cache of keys and values that grows in place. Import this only where transformers is known to be installed."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_ROOM = 32  # tokens


class _LayerWithRoom(DynamicLayer):
    """transformers' layer copies all that it holds for each new token, which takes longer than the attention."""

    _stores: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys = keys.to(values.dtype)  # RoPE widens them, and autocast would narrow them again for each token
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        if not self._stores or stop > self._stores[0].shape[2]:
            before = self._stores
            self._stores = tuple(new.new_empty(*new.shape[:2], stop + _ROOM, new.shape[3]) for new in (keys, values))
            for store, old in zip(self._stores, before, strict=False):
                store[:, :, :start] = old[:, :, :start]
        for store, new in zip(self._stores, (keys, values), strict=True):
            store[:, :, start:stop] = new
        self._show(stop)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        if self._stores:
            self._stores = tuple(store.index_select(0, rows) for store in self._stores)
            self._show(self.get_seq_length())

    def _show(self, length: int) -> None:
        self.keys, self.values = (store[:, :, :length] for store in self._stores)


def new_cache(config: Any) -> Any:
    """Layers of other kinds, such as those with a sliding window, stay transformers' own."""
    cache = DynamicCache(config=config)
    cache.layers = [_LayerWithRoom() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache
