"""Everything that changes as a run goes on, and how it gets into and out of a checkpoint."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastweight._checkpoint.step_folder import Checkpoint
from fastweight._checkpoint.store import CheckpointStore
from fastweight._checkpoint.tensors import write_tensors
from fastweight._data.sampler import ResumableSampler
from fastweight._errors import InputError
from fastweight._model.network import Network
from fastweight._ops import native
from fastweight._optim.adamw import AdamW
from fastweight._optim.early_stopping import EarlyStopping
from fastweight._optim.loss_scaler import LossScaler
from fastweight._optim.muon import Muon
from fastweight._optim.newton_schulz import orthogonalise
from fastweight._optim.precision import Precision
from fastweight._optim.sharding import copy_whole_into, is_sharded, whole
from fastweight._optim.state import optimizer_tensors, restore_optimizer
from fastweight._train.parallel import shared_among
from fastweight._train.plan import Plan
from fastweight._train.team import Team

VERSION = 1
# Up to this width a matrix fits a core's cache, which the native orthogonalisation relies on.
_WIDEST_FOR_NATIVE_MUON = 512


@dataclasses.dataclass
class Tally:
    """The part of the state that is plain numbers."""

    step: int = 0
    position: float = 0.0
    """In the schedule."""
    stages: int = 1
    """How many of the plan's stages the run knows of."""
    samples: int = 0
    tokens: int = 0
    micro_batch: int = 1
    seconds: float = 0.0
    """Wall clock of all the commands so far."""
    training_seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    pause_loss: float | None = None
    """If the extra evaluation at a pause beat the best. It is forgotten when the run goes on."""
    metrics_bytes: int = 0
    last_record: dict[str, Any] | None = None
    """The line that follows `metrics_bytes`, as it would be had there been no pause."""
    stop_reason: str | None = None

    def best(self) -> tuple[int | None, float | None]:
        """The step and loss of the model in best/."""
        if self.pause_loss is None:
            return self.best_step, self.best_loss
        return self.step, self.pause_loss

    def tokens_per_second(self) -> float:
        return self.tokens / self.training_seconds if self.training_seconds else 0.0

    def loss_to_beat(self) -> float:
        return math.inf if self.best_loss is None else self.best_loss


def read_tally(checkpoint: Checkpoint) -> Tally:
    state = checkpoint.state
    if not isinstance(state, dict) or state.get("version") != VERSION:
        raise InputError(f"{checkpoint.path} is not from this release's trainer. Upgrade it.")
    return Tally(**state["tally"])


def _make_optimizer(network: Network, plan: Plan, team: Team) -> AdamW | Muon:
    if plan.optimizer == "adamw":
        return AdamW(
            network, plan.lr, plan.betas, weight_decay=plan.weight_decay, decay_all=plan.decay_all
        )
    is_small = network.shape.d_model <= _WIDEST_FOR_NATIVE_MUON
    is_native = is_small and native.handles(network.head, network.head)
    return Muon(
        network,
        network.hidden_matrices(),
        plan.lr,
        plan.momentum,
        plan.weight_decay,
        adamw_lr=plan.adamw_lr,
        adamw_betas=plan.betas,
        adamw_weight_decay=plan.adamw_weight_decay,
        _orthogonalise=shared_among(team, native.orthogonalise if is_native else orthogonalise),
    )


class TrainingState:
    """Nothing here depends on the number of processes, so any number can go on from it.

    Each process draws the whole global batch from its own copy of the sampler. There is no
    generator to save either: each step seeds its own from the run's seed and the step number.
    """

    def __init__(
        self, network: Network, plan: Plan, precision: Precision, windows: int, team: Team
    ) -> None:
        self.network = network
        self.optimizer = _make_optimizer(network, plan, team)
        automatic = "dynamic" if precision is Precision.FP16 else "none"
        scaling = automatic if plan.loss_scaling == "auto" else plan.loss_scaling
        self.scaler = LossScaler(scaling, plan.loss_scale)
        self.sampler = ResumableSampler(
            plan.data, windows, seed=plan.seed if plan.shuffle else None
        )
        self.stopping = EarlyStopping(max(1, plan.patience), plan.min_improvement)
        self.tally = Tally(micro_batch=plan.micro_batch)
        self.best_weights: dict[str, Tensor] = {}
        """Only on the leader. With them a checkpoint can rebuild best/, whatever befell it."""
        self._plan = plan

    def gather_weights(self, team: Team) -> dict[str, Tensor]:
        """A copy on the leader's CPU. All processes must call this."""
        gathered = ((name, whole(each)) for name, each in self.network.named_parameters())
        return {name: each.to("cpu", copy=True) for name, each in gathered if team.is_leader}

    def save(self, store: CheckpointStore, team: Team, identity: Mapping[str, str]) -> None:
        parts = {
            "model": _share_of(dict(self.network.named_parameters()), team),
            "optimizer": _share_of(optimizer_tensors(self.optimizer), team),
            "best": self.best_weights,
        }
        numbers = {
            "version": VERSION,
            **identity,
            "seed": self._plan.seed,
            "planned_micro_batch": self._plan.micro_batch,
            "tally": dataclasses.asdict(self.tally),
            "sampler": self.sampler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "stopping": self.stopping.state_dict(),
        }
        step = self.tally.step

        def write_parts() -> None:
            suffix = "" if team.is_leader else f"-{team.rank:05d}"
            for stem, tensors in parts.items():
                if tensors:
                    write_tensors(store._staging(step) / f"{stem}{suffix}.safetensors", tensors)

        try:
            team.on_leader(lambda: store._begin(step))
            team.together(write_parts)
            team.on_leader(lambda: store._commit(step, numbers))
        finally:
            if team.is_leader:
                store._abort(step)

    def load(self, checkpoint: Checkpoint, team: Team, identity: Mapping[str, str]) -> None:
        self.tally = read_tally(checkpoint)
        numbers = checkpoint.state
        for what, digest in identity.items():
            if numbers[what] != digest:
                raise InputError(
                    f"{checkpoint.path} was trained with another {what} than this run has. "
                    "Restore the run's own files, or choose a new --out."
                )
        if numbers["planned_micro_batch"] != self._plan.micro_batch:
            self.tally.micro_batch = self._plan.micro_batch  # A new setting beats an old halving.
        weights = checkpoint.tensors("model")
        for name, parameter in self.network.named_parameters():
            copy_whole_into(parameter, weights[name])
        restore_optimizer(self.optimizer, checkpoint.tensors("optimizer"))
        if team.is_leader and self.tally.best_step is not None:
            self.best_weights = dict(checkpoint.tensors("best"))
        self.sampler.load_state_dict(numbers["sampler"])
        self.stopping.load_state_dict(numbers["stopping"])
        scaler = numbers["scaler"]
        if scaler["mode"] != self.scaler.mode:  # The precision has changed; the counts still hold.
            scaler = {**scaler, "mode": self.scaler.mode, "factor": self.scaler.factor}
        self.scaler.load_state_dict(scaler)


def _share_of(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    """The whole tensors that this process writes. Sharded ones are gathered one at a time."""
    share, loads = {}, [0] * team.size
    for name, tensor in sorted(tensors.items()):
        writer = loads.index(min(loads)) if is_sharded(tensor) else 0
        loads[writer] += tensor.numel()
        gathered = whole(tensor)
        if writer == team.rank:
            share[name] = gathered.cpu()
    return share
