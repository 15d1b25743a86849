"""A search with Optuna: pip install optuna, then torchrun --nproc_per_node=2 examples/tuning.py [overrides]

Under torchrun, each rank has a study of its own. All have the same seed and see the same scores, so they agree.
Each trial is a run, so after a stop the same command skips those that are finished.
"""

import sys

import optuna
import torch
from digits import digits
from torch import nn

import trainer


class Pruner:
    """Ends a run whose accuracy is below the median of earlier trials. The run validates, saves and finishes."""

    def __init__(self, trial):
        self.trial = trial
        self.accuracies = {}

    def after_validation(self, run):
        self.accuracies[run.epoch] = run.metrics["val/accuracy"]
        self.trial.report(self.accuracies[run.epoch], run.epoch)
        if self.trial.should_prune():
            run.request_stop()

    def state_dict(self):
        return {"accuracies": self.accuracies}

    def load_state_dict(self, state):
        self.accuracies = state["accuracies"]
        for epoch, accuracy in self.accuracies.items():
            self.trial.report(accuracy, epoch)


def objective(trial):
    rate = trial.suggest_float("rate", 1e-5, 1e-1, log=True)
    width = trial.suggest_int("width", 16, 256, log=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))
    recipe = ["optimizer=adamw", f"optimizer.lr={rate}", "train.epochs=5", *sys.argv[1:]]
    recipe.append(f"run.dir=runs/trial-{trial.number}")
    run = trainer.fit(model, digits(), digits("t10k"), hooks=[Pruner(trial)], overrides=recipe)
    if run.summary["status"] != "finished":
        sys.exit()
    if trial.should_prune():  # raised within the hook, it would be the run's failure
        raise optuna.TrialPruned
    return run.summary["val"]["accuracy"]


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
study.optimize(objective, n_trials=6)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"best accuracy {study.best_value:.3f} with {study.best_params}; {len(pruned)} trials were pruned")
