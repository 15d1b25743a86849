"""Direct preference optimisation (Rafailov and others, 2023)."""

from torch.nn import functional

from trainer.config.schema import require
from trainer.protocols import DataInfo
from trainer.tasks.preference import PairLoss, Pairs, PreferenceTask


class DPO(PreferenceTask):
    """task=dpo: an answer's reward is `beta` times the log of how much likelier the model finds it than at first."""

    def __init__(self, info: DataInfo, beta: float = 0.1) -> None:
        require(isinstance(beta, int | float) and beta > 0, "task.beta", beta, "a number above 0")
        super().__init__(info)
        self.beta = beta

    def loss(self, pairs: Pairs) -> PairLoss:
        chosen, rejected = (self.beta * pairs.log_ratios()).unbind(1)
        return PairLoss(-functional.logsigmoid(chosen - rejected), chosen, rejected)
