"""The calls that tell how far a GPU has come."""

from typing import Any

import torch


class CudaQueue:
    """Puts marks into a GPU's queue of work, and reads them without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._aside = torch.cuda.Stream(device)
        self._device = device
        self._note = torch.zeros((), dtype=torch.int32, device=device)

    def prove(self) -> None:
        """Check that marks work: raise unless a note and two marks come back from the GPU."""
        first = self.mark(in_graph=False)
        self.note(1)
        last = self.mark(in_graph=False)
        last.synchronize()
        if not (first.query() and first.elapsed_time(last) >= 0 and self.read_note() == 1):
            raise RuntimeError("a mark did not come back from the GPU")

    def mark(self, in_graph: bool) -> Any:
        event = torch.cuda.Event(enable_timing=True, external=in_graph)
        event.record(self._stream)
        return event

    def note(self, number: int) -> None:
        """Store the phase on the GPU. A graph's events show only its latest launch, and the GPU may be behind that."""
        self._note.fill_(number)

    def attach_thread(self) -> None:
        torch.cuda.set_device(self._device)

    def read_note(self) -> int:
        with torch.cuda.stream(self._aside):
            return int(self._note)

    def is_idle(self) -> bool:
        return self._stream.query()
