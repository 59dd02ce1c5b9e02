"""Everything that changes as a run goes on, and how it gets into and out of a checkpoint."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from fastweight._distributed.gathering import WholeTensors, streaming
from fastweight._distributed.process_group import ProcessGroup
from fastweight._distributed.shared_muon import SharedMuon
from fastweight._errors import DamagedFileError, InputError
from fastweight._model.network import Network
from fastweight._optim.adamw import AdamW
from fastweight._optim.early_stopping import EarlyStopping
from fastweight._optim.loss_scaler import LossScaler
from fastweight._optim.muon import Muon
from fastweight._optim.optimizer_state import optimizer_tensors, restore_optimizer
from fastweight._optim.precision import Precision
from fastweight._optim.sharding import is_sharded, local, part_like
from fastweight._order.sampler import ResumableSampler
from fastweight._plan.counters import Counters
from fastweight._plan.plan import Plan
from fastweight._storage.checkpoint_store import Checkpoint, CheckpointStore
from fastweight._storage.run_folder import RunFolder
from fastweight._storage.tensor_files import TensorStream, write_tensors
from fastweight._text.wording import for_the_shell
from fastweight._train.metrics import leading_crc32

VERSION = 4


class SaveQueue:
    """One save at a time, in order. All processes must make the same calls."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._worker: tuple[ThreadPoolExecutor, ProcessGroup] | None = None
        self._running: Future[None] | None = None
        self.longest_seconds = 0.0
        """Of the saves that ran in the background."""

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        with self._group.duplicate() as group, ThreadPoolExecutor(1, "fastweight-save") as pool:
            self._worker = pool, group
            try:
                yield
                self.wait()
            finally:
                self._worker = None

    @property
    def is_in_background(self) -> bool:
        """If so, a save may use nothing that training changes, and no group but the one given."""
        return self._worker is not None

    @property
    def has_failed(self) -> bool:
        return bool(self._running and self._running.done() and self._running.exception())

    def submit(self, save: Callable[[ProcessGroup], None]) -> None:
        if self._worker is None:
            save(self._group)
        else:
            self.wait()
            self._running = self._worker[0].submit(self._timed, save, self._worker[1])

    def _timed(self, save: Callable[[ProcessGroup], None], group: ProcessGroup) -> None:
        started = time.monotonic()
        save(group)
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)

    def wait(self) -> None:
        """Until the last save is on the disk. Its error, if it had one, is raised here."""
        running, self._running = self._running, None
        if running is not None:
            running.result()


def latest_checkpoint(run: RunFolder) -> Checkpoint | None:
    """None only if training has not begun."""
    way_on = (
        "To go on from its best model: "
        f"fastweight train CORPUS --out NEW --init-from {for_the_shell(run.path)}"
    )
    try:
        checkpoint = CheckpointStore(run.checkpoints).load_latest()
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} {way_on}" if run.best.exists() else error) from None
    if checkpoint is None and (run.metrics.exists() or run.best.exists()):
        raise DamagedFileError(
            f"{run.path} has been trained, but {run.checkpoints} holds no checkpoint. Restore one "
            f"from a copy. {way_on if run.best.exists() else 'Or choose a new --out.'}"
        )
    return checkpoint


def upgrade(checkpoint: Checkpoint) -> dict[str, Any]:
    """The numbers in a checkpoint, as this release would have stored them."""
    state = checkpoint.state
    if not isinstance(state, dict) or state.get("version") not in range(1, VERSION + 1):
        raise InputError(f"{checkpoint.path} is not from this release's trainer. Upgrade it.")
    unknown = dict.fromkeys(["best_without_corpus", "pause_without_corpus", "first_loss"])
    tally = unknown | {"is_logged": True, "evaluation": None, "steps_astray": 0} | state["tally"]
    if tally.get("metrics_crc32") is None:
        metrics = RunFolder(checkpoint.path.parents[1]).metrics
        tally["metrics_crc32"] = leading_crc32(metrics, tally["metrics_bytes"])
    return {"frozen": None, **state, "tally": tally}


def read_counters(checkpoint: Checkpoint) -> Counters:
    return Counters(**upgrade(checkpoint)["tally"])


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
        self.best_weights: WholeTensors | None = None
        """With them a checkpoint can rebuild best/, whatever befell it."""
        self.saves = SaveQueue(group)
        self._plan, self._group = plan, group

    def copy_weights(self, source: Mapping[str, Tensor] | None = None) -> WholeTensors:
        """The network's, or whole ones that fit it, on the CPU. Unless sharded, on rank 0 alone."""
        like, parts = self.network.stored_tensors(), {}
        if self._group.is_rank_zero or any(map(is_sharded, like.values())):
            for name, own in like.items():
                part = local(own) if source is None else part_like(source[name], own)
                parts[name] = part.detach().to("cpu", copy=True)
        return WholeTensors(like, parts)

    def save(self, store: CheckpointStore, identity: Mapping[str, str]) -> None:
        """It is on the disk once `saves` has been waited for."""
        step, numbers = self.counters.step, self._numbers(identity)
        files = {
            "model": WholeTensors(self.network.stored_tensors()),
            "optimizer": WholeTensors(optimizer_tensors(self.optimizer)),
        }
        if self.best_weights is not None:
            files["best"] = self.best_weights
        suffix = "" if self._group.is_rank_zero else f"-{self._group.rank:05d}"
        self.saves.wait()  # One snapshot at a time.
        sources = {stem: self._share_of(each) for stem, each in files.items()}

        def write_file(stem: str) -> None:
            with sources[stem] as stream:
                if stream.like:
                    write_tensors(store._staging(step) / f"{stem}{suffix}.safetensors", stream)

        def write_checkpoint(group: ProcessGroup) -> None:
            try:
                group.on_rank_zero(lambda: store._begin(step))
                for stem in sources:
                    group.on_all_ranks(functools.partial(write_file, stem))
                group.on_rank_zero(lambda: store._commit(step, numbers))
            finally:
                if group.is_rank_zero:
                    store._abort(step)

        self.saves.submit(write_checkpoint)

    def _share_of(self, tensors: WholeTensors) -> contextlib.AbstractContextManager[TensorStream]:
        """Those that this process writes. For a save in the background, they are copied now."""
        share = streaming(tensors, self._group, writers=self._group.world_size)
        if not self.saves.is_in_background:
            return share
        with share as (like, values):
            is_live = tensors is not self.best_weights
            copies = [each.to("cpu", copy=is_live) for each in values]
        return contextlib.nullcontext(TensorStream(like, iter(copies)))

    def _numbers(self, identity: Mapping[str, str]) -> dict[str, Any]:
        return {
            "version": VERSION,
            **identity,
            "seed": self._plan.seed,
            "planned_micro_batch": self._plan.micro_batch,
            "tally": dataclasses.asdict(self.counters),
            "sampler": self.sampler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "stopping": self.stopping.state_dict(),
            "frozen": self.network.frozen_digest,
        }

    def load(self, checkpoint: Checkpoint, identity: Mapping[str, str]) -> None:
        numbers = upgrade(checkpoint)
        self.counters = Counters(**numbers["tally"])
        for what, digest in identity.items():
            if numbers[what] != digest:
                raise InputError(
                    f"{checkpoint.path} was trained with another {what} than this run has. "
                    "Restore the run's own files, or choose a new --out."
                )
        if numbers["planned_micro_batch"] != self._plan.micro_batch:
            # A new setting beats an old halving.
            self.counters.micro_batch = self._plan.micro_batch
        weights = checkpoint.tensors("model")
        self.network.check_fit(weights, numbers["frozen"], checkpoint.path)
        self.network.load_stored(weights)
        restore_optimizer(self.optimizer, checkpoint.tensors("optimizer"))
        if self.counters.best_step is not None:
            self.best_weights = self.copy_weights(checkpoint.tensors("best"))
        self.sampler.load_state_dict(numbers["sampler"])
        self.stopping.load_state_dict(numbers["stopping"])
        scaler = numbers["scaler"]
        if scaler["mode"] != self.scaler.mode:  # The precision has changed; the counts still hold.
            scaler = {**scaler, "mode": self.scaler.mode, "factor": self.scaler.factor}
        self.scaler.load_state_dict(scaler)
