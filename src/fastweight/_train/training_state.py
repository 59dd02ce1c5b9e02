"""Everything that changes as a run goes on, and how it gets into and out of a checkpoint."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from fastweight._distributed.process_group import ProcessGroup
from fastweight._distributed.shared_muon import SharedMuon
from fastweight._errors import InputError
from fastweight._model.network import Network
from fastweight._optim.adamw import AdamW
from fastweight._optim.early_stopping import EarlyStopping
from fastweight._optim.loss_scaler import LossScaler
from fastweight._optim.muon import Muon
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._optim.precision import Precision
from fastweight._optim.sharding import is_sharded, whole
from fastweight._order.sampler import ResumableSampler
from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan
from fastweight._storage.checkpoint_folder import Checkpoint
from fastweight._storage.checkpoint_store import CheckpointStore
from fastweight._storage.tensor_files import write_tensors

VERSION = 3


def read_counters(checkpoint: Checkpoint) -> Counters:
    state = checkpoint.state
    if not isinstance(state, dict) or state.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{checkpoint.path} is not from this release's trainer. Upgrade it.")
    return Counters(**state["tally"])


def _make_optimizer(network: Network, plan: Plan, group: ProcessGroup) -> AdamW | Muon:
    if plan.optimizer == "adamw":
        return AdamW(
            network, plan.lr, plan.betas, weight_decay=plan.weight_decay, decay_all=plan.decay_all
        )
    return SharedMuon(network, plan, group)


class TrainingState:
    """Nothing here depends on the number of processes, so any number can go on from it.

    Each process draws the whole global batch from its own copy of the sampler. There is no
    generator to save either: each step seeds its own from the run's seed and the step number.
    """

    def __init__(
        self, network: Network, plan: Plan, precision: Precision, windows: int, group: ProcessGroup
    ) -> None:
        self.network = network
        self.optimizer = _make_optimizer(network, plan, group)
        automatic = "dynamic" if precision is Precision.FP16 else "none"
        scaling = automatic if plan.loss_scaling == "auto" else plan.loss_scaling
        self.scaler = LossScaler(scaling, plan.loss_scale)
        self.sampler = ResumableSampler(
            plan.data, windows, seed=plan.seed if plan.shuffle else None
        )
        self.stopping = EarlyStopping(max(1, plan.patience), plan.min_improvement)
        self.counters = Counters(micro_batch=plan.micro_batch)
        self.best_weights: dict[str, Tensor] = {}
        """Only on rank 0. With them a checkpoint can rebuild best/, whatever befell it."""
        self._plan = plan

    def gather_weights(self, group: ProcessGroup) -> dict[str, Tensor]:
        """A copy on the CPU of rank 0. All processes must call this."""
        gathered = ((name, whole(each)) for name, each in self.network.stored_tensors().items())
        return {name: each.to("cpu", copy=True) for name, each in gathered if group.is_rank_zero}

    def save(
        self, store: CheckpointStore, group: ProcessGroup, identity: Mapping[str, str]
    ) -> None:
        parts = {
            "model": _share_of(self.network.stored_tensors(), group),
            "optimizer": _share_of(optimizer_tensors(self.optimizer), group),
            "best": self.best_weights,
        }
        numbers = {
            "version": VERSION,
            **identity,
            "seed": self._plan.seed,
            "planned_micro_batch": self._plan.micro_batch,
            "tally": dataclasses.asdict(self.counters),
            "sampler": self.sampler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "stopping": self.stopping.state_dict(),
        }
        if self.network.frozen_digest is not None:
            numbers["frozen"] = self.network.frozen_digest
        step = self.counters.step

        def write_parts() -> None:
            suffix = "" if group.is_rank_zero else f"-{group.rank:05d}"
            for stem, tensors in parts.items():
                if tensors:
                    write_tensors(store._staging(step) / f"{stem}{suffix}.safetensors", tensors)

        try:
            group.on_rank_zero(lambda: store._begin(step))
            group.on_all_ranks(write_parts)
            group.on_rank_zero(lambda: store._commit(step, numbers))
        finally:
            if group.is_rank_zero:
                store._abort(step)

    def load(
        self, checkpoint: Checkpoint, group: ProcessGroup, identity: Mapping[str, str]
    ) -> None:
        self.counters = read_counters(checkpoint)
        numbers = checkpoint.state
        for what, digest in identity.items():
            if numbers[what] != digest:
                raise InputError(
                    f"{checkpoint.path} was trained with another {what} than this run has. "
                    "Restore the run's own files, or choose a new --out."
                )
        if numbers["planned_micro_batch"] != self._plan.micro_batch:
            self.counters.micro_batch = (
                self._plan.micro_batch
            )  # A new setting beats an old halving.
        weights = checkpoint.tensors("model")
        self.network.check_fit(weights, numbers.get("frozen"), checkpoint.path)
        self.network.load_stored(weights)
        restore_optimizer(self.optimizer, checkpoint.tensors("optimizer"))
        if group.is_rank_zero and self.counters.best_step is not None:
            self.best_weights = dict(checkpoint.tensors("best"))
        self.sampler.load_state_dict(numbers["sampler"])
        self.stopping.load_state_dict(numbers["stopping"])
        scaler = numbers["scaler"]
        if scaler["mode"] != self.scaler.mode:  # The precision has changed; the counts still hold.
            scaler = {**scaler, "mode": self.scaler.mode, "factor": self.scaler.factor}
        self.scaler.load_state_dict(scaler)


def _share_of(tensors: Mapping[str, Tensor], group: ProcessGroup) -> dict[str, Tensor]:
    """The whole tensors that this process writes. Sharded ones are gathered one at a time."""
    share, loads = {}, [0] * group.world_size
    for name, tensor in sorted(tensors.items()):
        writer = loads.index(min(loads)) if is_sharded(tensor) else 0
        loads[writer] += tensor.numel()
        gathered = whole(tensor)
        if writer == group.rank:
            share[name] = gathered.cpu()
    return share
