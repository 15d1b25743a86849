"""The copy in memory that training waits for."""

import mmap
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness import CUSTOM, checkpoint, solo

from trainer.checkpoint.staging_buffer import StagingBuffer

BALLAST = 1 << 24
COUNTING = f"""
import resource, planted, torch
from trainer.checkpoint.files import CheckpointWriter

def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

def counted(*args, start=CheckpointWriter.start):
    before = page_faults()
    start(*args)
    with open("faults", "a") as file:
        print(page_faults() - before, file=file)

CheckpointWriter.start = counted

class Net(planted.Net):
    def __init__(self):
        super().__init__()
        self.ballast = torch.nn.Parameter(torch.full([{BALLAST}], 3.0), requires_grad=False)
"""


def test_no_save_needs_fresh_pages_be_it_the_first_or_one_after_workers_fork():
    Path("counting.py").write_text(COUNTING)
    solo(*CUSTOM, "model._target_=counting.Net", "data.workers=1", "run.dir=a").ok()
    faults = [int(line) for line in Path("faults").read_text().split()]
    assert len(faults) == 3 and max(faults) < 4 * BALLAST / mmap.PAGESIZE / 8, faults
    assert (checkpoint("a")["model"]["ballast"] == 3).all()


def test_a_copy_keeps_a_counter_such_as_the_milestones_of_a_scheduler():
    assert StagingBuffer().take({"milestones": Counter([3, 3, 5])}) == {"milestones": Counter({3: 2, 5: 1})}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_copy_keeps_values_and_ties_at_any_size_and_no_later_change(dtype):
    wide = torch.randn(400, 300, generator=torch.Generator().manual_seed(0)).relu().to(dtype)
    live = {"wide": wide, "tied": wide, "turned": wide.T, "parts": [wide[0, 0], wide[:0]]}
    expected = {
        key: [part.clone() for part in value] if key == "parts" else value.clone() for key, value in live.items()
    }
    host_copy = StagingBuffer()
    host_copy.take({"wide": torch.ones(5)})
    copy = host_copy.take(live)
    wide.zero_()
    torch.save(copy, "copy.pt")
    loaded = torch.load("copy.pt")
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert loaded["tied"].data_ptr() == loaded["wide"].data_ptr()
