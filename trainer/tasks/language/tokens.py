"""What a loss over tokens is given."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.tasks.language.packing import TokenBatch


@dataclass
class Tokens:
    """The scored tokens of a micro-batch. Each field, and what each method returns, has an entry for each."""

    batch: TokenBatch
    log_probabilities: Tensor
    of_reference: Tensor | None = None  # the log-probabilities under the model as it was at the start
    advantages: Tensor | None = None  # of the token's answer, in reinforcement learning

    @property
    def ids(self) -> Tensor:
        return self.batch.targets

    def sums(self, values: Tensor) -> Tensor:
        """Return the sum of the values over each token's whole sequence."""
        sequences = self.batch.slots // self.batch.labels.shape[1]
        return self.batch.sums(values).index_select(0, sequences)

    def lengths(self) -> Tensor:
        """Return the number of scored tokens in each token's sequence."""
        return self.sums(torch.ones_like(self.log_probabilities))
