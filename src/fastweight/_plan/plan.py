"""Every decision about a run. It is stored, so that a later release's rules cannot move it.

A *position* in its schedule counts steps. In a run that ends by the clock it is a fraction of the
planned steps, and moves with the time used.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from fastweight._model.architecture import Architecture
from fastweight._model.architectures import architecture_of, read_shape
from fastweight._model.shape import Shape, recall_spec_of
from fastweight._optim import schedules
from fastweight._optim.schedules import Schedule
from fastweight._recall.spec import RecallSpec

_COSINE_FLOOR = 0.1
_STEP_DROPS = 4


@dataclasses.dataclass(frozen=True)
class Stage:
    """From position `start` on, the schedule is one that ends at `end`. Each extension adds one."""

    start: float
    end: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """A field that shares its name with a setting holds that setting's final value."""

    shape: Shape
    parameters: int
    data: str
    """Identifies the token streams."""
    indexed_tokens: int = 0
    """The most that its corpus index holds."""
    echo_tokens: int = 0
    """The length of the passage that some windows recall as if they had read it before."""
    echo_one_in: int = 1
    """One window in so many does."""

    stages: tuple[Stage, ...]
    steps: int | None = None
    """None if the run ends by the clock."""
    epochs: float | None = None
    time: float | None = None
    samples: int | None = None
    """The windows in all the epochs, if that is how the length was given."""
    most_steps: int | None = None
    """After which a run that goes by the clock has learned all it can, and ends early."""

    window: int
    batch_size: int
    micro_batch: int
    shuffle: bool = True
    seed: int = 0
    init_from: str | None = None
    init_seed: int | None = None
    """That of the model of `init_from`, which gives the tensors that it does not store."""
    dropout: float = 0.0
    stray_share: float = 0.0
    """Of the inputs, which random tokens replace."""
    last_token_only: bool = False

    optimizer: str
    lr: float
    adamw_lr: float
    """For the parameters that AdamW trains, which under Muon is those outside the matrices."""
    momentum: float = 0.95
    betas: tuple[float, float]
    weight_decay: float
    adamw_weight_decay: float
    decay_all: bool = False
    schedule: str = "linear"
    warmup: int
    decay_share: float = 0.7
    clip_norm: float = 1.0
    clip_value: float = 0.0
    precision: str = "auto"
    may_quantise: bool = True
    """A frozen base, if the precision is automatic. Runs that began without it go on so."""
    loss_scaling: str = "auto"
    loss_scale: float = 2.0**15

    eval_every: int
    validation_windows: int | None = None
    """How many windows of the validation text are scored, or None for all of it."""
    validation_tokens: int | None = None
    """How many of its tokens are scored, if `time` has no room for all."""
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3
    patience: int = 0
    min_improvement: float = 0.0
    stops_if_overfit: bool = False
    memory_budget: float | None = None
    device: str = "auto"
    parallel: str = "ddp"
    shards: int = 1
    """Among how many processes the weights were divided when the micro-batch was last fitted."""
    keeps_whole_gradient: bool = True
    """Under FSDP: whether there is room to add up a step's passes before exchanging anything."""
    failed_micro_batch: int | None = None
    """What `micro_batch` was until FSDP ran out of memory. Asking for it again changes nothing."""
    compile: str = "auto"
    tensorboard: bool = False

    @property
    def architecture(self) -> Architecture[Any]:
        return architecture_of(self.shape)

    @property
    def recall(self) -> str:
        return self.architecture.recall_mode(vars(self.shape))

    @property
    def recall_spec(self) -> RecallSpec | None:
        return recall_spec_of(self.shape)

    @property
    def index_bytes(self) -> int:
        return self.indexed_tokens * spec.index_bytes if (spec := self.recall_spec) else 0

    @property
    def recall_label(self) -> str:
        spec = self.recall_spec
        if spec and self.recall == "corpus" and self.indexed_tokens == spec.most_indexed:
            return f"corpus, which is sampled down to {self.indexed_tokens:,} tokens"
        return self.recall

    @property
    def guessing_loss(self) -> float:
        """That of a model to which every token is as likely as any other."""
        return math.log(self.shape.vocab_size)

    @property
    def network_label(self) -> str:
        shape = self.shape
        return f"{self.architecture.label(shape)}, width {shape.d_model}, depth {shape.layers}"

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"shape": self.shape.to_json()}
        return {"arch": self.architecture.name, **fields}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        fields = {**content, "betas": tuple(content["betas"])}
        fields["shape"] = read_shape(fields.pop("arch"), content["shape"])
        fields["stages"] = tuple(Stage(**stage) for stage in content["stages"])
        return cls(**fields)


def _schedule(plan: Plan, end: float) -> Schedule:
    if plan.schedule == "constant":
        return schedules.step_decay(1.0, 1.0, end, plan.warmup)
    if plan.schedule == "cosine":
        return schedules.cosine(1.0, _COSINE_FLOOR, end, plan.warmup)
    if plan.schedule == "step":
        return schedules.step_decay(1.0, 0.5, (end - plan.warmup) / _STEP_DROPS, plan.warmup)
    decay = min(plan.decay_share * end, end - plan.warmup)
    return schedules.warmup_hold_decay(1.0, end, plan.warmup, decay)


def ramp_length(stage: Stage) -> float:
    """How long an extension takes to bring the rate over to its new schedule."""
    return max(10.0, (stage.end - stage.start) / 10)


def _extended(before: Schedule, after: Schedule, stage: Stage) -> Schedule:
    last = before(max(0.0, stage.start - 1))

    def share(position: float) -> float:
        if position < stage.start:
            return before(position)
        blend = min(1.0, (position - stage.start + 1) / ramp_length(stage))
        return after(position) if blend == 1 else last + blend * (after(position) - last)

    return share


def rate_share(plan: Plan) -> Schedule:
    """The learning rate at each position, as a share of its peak."""
    share = _schedule(plan, plan.stages[0].end)
    for stage in plan.stages[1:]:
        share = _extended(share, _schedule(plan, stage.end), stage)
    return share


def may_stop_early(plan: Plan, position: float) -> bool:
    """A plateau at the full rate says little about where the decay will lead."""
    stage = plan.stages[-1]
    if position < max(plan.warmup, stage.start + ramp_length(stage) if stage.start else 0):
        return False
    return plan.schedule == "constant" or _schedule(plan, stage.end)(position) <= 0.5
