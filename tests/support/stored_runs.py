"""How the stored runs of `planted.Net(norm=True)` are checked on any CPU."""

from pathlib import Path

import torch

# Batch norm cancels the bias before it, so that its gradient is rounding alone, which Adam turns into whole steps.
# Where that bias ends, and the running mean that follows it, depends on the CPU, in the release that stored them too.
DRIFTING = ("hidden.bias", "norm.running_mean")
NOTING_THE_START = "+hooks.start._target_=stored_runs.StartingWeights"


class StartingWeights:
    def on_start(self, run):
        torch.save(run.model.state_dict(), "started.pt")


def assert_continued(folder, stored, finished):
    """The run began with all of the stored model, to the bit, and ended where the release that stored it did."""
    began = torch.load(stored / "checkpoints/step-7.pt")["model"]
    torch.testing.assert_close(dict(torch.load("started.pt")), dict(began), rtol=0, atol=0)
    ended, expected = torch.load(Path(folder, "checkpoints/last.pt"))["model"], torch.load(finished)
    for name in DRIFTING:
        assert ended.pop(name).shape == expected.pop(name).shape
    torch.testing.assert_close(ended, expected, rtol=0, atol=1e-5)
