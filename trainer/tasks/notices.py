"""Warnings that a task would otherwise repeat for every batch."""

import logging

log = logging.getLogger(__name__)


class WarnsOnce:
    _warned: frozenset[str] = frozenset()  # a class default, since a task that an earlier release pickled has none

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned |= {text}
            log.warning("%s", text)
