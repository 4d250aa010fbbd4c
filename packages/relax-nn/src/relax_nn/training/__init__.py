"""Training: what users reach as `relax.training`."""

from relax_nn.training import loss, optimizer
from relax_nn.training.appending import AppendLoss
from relax_nn.training.loss import CategoricalCrossEntropyLoss, CrossEntropyLoss, L1Loss, Loss, MSELoss
from relax_nn.training.optimizer import SGD, Adam, AdamW, MomentumSGD, Optimizer
from relax_nn.training.setup import SetupTrainer
from relax_nn.training.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "AppendLoss",
    "CategoricalCrossEntropyLoss",
    "CrossEntropyLoss",
    "L1Loss",
    "Loss",
    "MSELoss",
    "MomentumSGD",
    "Optimizer",
    "SetupTrainer",
    "Trainer",
    "loss",
    "optimizer",
]
