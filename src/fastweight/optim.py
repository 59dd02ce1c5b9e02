"""Optimizers, schedules, clipping and mixed precision for any PyTorch training loop."""

from fastweight._moved import publish
from fastweight._optim.adamw import AdamW, scale_rates
from fastweight._optim.clipping import clip_by_norm, clip_by_value, gradient_norm
from fastweight._optim.early_stopping import EarlyStopping
from fastweight._optim.loss_scaler import LossScaler
from fastweight._optim.muon import Muon
from fastweight._optim.optimizer_state import (
    load_optimizer,
    optimizer_tensors,
    restore_optimizer,
    save_optimizer,
)
from fastweight._optim.precision import Precision, choose_precision
from fastweight._optim.schedules import (
    constant,
    cosine,
    linear_warmup,
    step_decay,
    warmup_hold_decay,
)
from fastweight._optim.step import StepOutcome, accumulate_gradients, guarded_step

__all__ = [
    "AdamW",
    "EarlyStopping",
    "LossScaler",
    "Muon",
    "Precision",
    "StepOutcome",
    "accumulate_gradients",
    "choose_precision",
    "clip_by_norm",
    "clip_by_value",
    "constant",
    "cosine",
    "gradient_norm",
    "guarded_step",
    "linear_warmup",
    "load_optimizer",
    "optimizer_tensors",
    "restore_optimizer",
    "save_optimizer",
    "scale_rates",
    "step_decay",
    "warmup_hold_decay",
]
publish(__name__, map(globals().get, __all__))
