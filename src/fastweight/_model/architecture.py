"""What planning and storage may ask about a family of networks, without building one.

Architectures import torch only to build something, since `prepare` has no use for its seconds.
"""

import abc
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from fastweight._model.costs import Execution, Work
from fastweight._model.shape import Shape
from fastweight._recall.spec import DEFAULT_SPEC, RecallSpec
from fastweight._tokens.tokenizer import DEFAULT_SPECIAL_TOKENS, Tokenizer

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fastweight._model.network import Network

Size = tuple[int, int]
"""Width and depth."""
Options = Mapping[str, Any]
"""Some fields of a shape: those that the user, or a model to start from, has fixed."""
OwnShape = TypeVar("OwnShape", bound=Shape)

# Each rung is two to three times the work of the one before.
LADDER = (
    *((64, 1), (64, 2), (96, 2), (128, 2), (128, 3), (192, 3), (256, 4), (384, 4), (384, 6)),
    *((512, 8), (768, 8), (768, 12), (1024, 16), (1536, 20), (2048, 24)),
    *((2560, 32), (4096, 32)),
)


class Architecture(abc.ABC, Generic[OwnShape]):
    name: ClassVar[str]
    shape_type: type[OwnShape]
    settings: ClassVar[tuple[str, ...]]
    """The settings of `train` that are fields of its shape."""
    training_settings: ClassVar[tuple[str, ...]] = ()
    """Those of them that change only how it is trained, so that fine-tuning may change them."""
    special_tokens: ClassVar[tuple[str, ...]] = tuple(DEFAULT_SPECIAL_TOKENS)
    """For a tokenizer that is trained for it."""

    tokens_per_weight: ClassVar[float]
    """The fewest training tokens for each matrix weight at which a larger size still pays."""
    adamw_lr: ClassVar[float]
    """The learning rate of its vectors, up to width 128."""
    embedding_memory: ClassVar[float] = math.inf
    """In epochs: how soon its embedding should forget."""
    window: ClassVar[int | None] = None
    """The training window, if it needs a particular one."""
    has_fused_head: ClassVar[bool] = True
    """Whether Triton gives its loss in one kernel, which keeps few logits at a time."""
    scoring_cost: ClassVar[float] = 1 / 3
    """Of a token, as a share of training on it."""

    @abc.abstractmethod
    def build(self, shape: OwnShape, dropout: float) -> "Network":
        """It must also work on the meta device."""

    def build_by_block(
        self, shape: OwnShape, dropout: float
    ) -> tuple["Network", Iterator["nn.Module"]]:
        """A network that may be on the meta device, until the iterator has been used up.

        That yields each block as soon as it has the weights that `build` would have given it, so
        that it can be sharded before the next one takes any memory. If blocks share weights, it
        yields none.
        """
        network = self.build(shape, dropout)
        return network, iter(network.block_modules())

    @abc.abstractmethod
    def count_parameters(self, shape: OwnShape) -> int: ...

    @abc.abstractmethod
    def work(self, shape: OwnShape) -> Work: ...

    @abc.abstractmethod
    def activation_bytes(self, shape: OwnShape, execution: Execution) -> float:
        """For each token: what all layers keep, and what the backward pass needs for one."""

    @abc.abstractmethod
    def transformers_module(self, shape: OwnShape) -> str:
        """The module that presents the network to transformers. An InputError if none can."""

    def frozen_bytes(self, shape: OwnShape) -> int:
        """The memory for weights that `count_parameters` leaves out."""
        return 0

    def has_fused_pass(self, shape: OwnShape, window: int) -> bool:
        """Whether a CPU with the kernels trains this network in one native call."""
        return False

    def fused_pass_bytes(self, shape: OwnShape, window: int, threads: int) -> tuple[float, float]:
        """What that pass holds however few tokens it is given, and what it holds for each."""
        raise NotImplementedError

    def own_tokenizer(self, shape: OwnShape) -> Tokenizer | None:
        """The tokenizer that comes with the shape, if one does."""
        return None

    def automatic_device(self, fastest: "torch.device") -> "torch.device":
        """What `--device auto` takes, where that would usually be `fastest`."""
        return fastest

    def check(self, options: Options) -> None:
        """Refuse options that no size can have, or whose code is missing."""

    def try_out(self, shape: OwnShape) -> None:
        """Refuse users' code that could not be trained at this size, which must fit in memory."""

    def sizes(self, options: Options) -> list[Size]:
        """The candidates, from the smallest to the largest."""
        width, depth = options.get("d_model"), options.get("layers")
        if width is not None and depth is None:
            depth = min(LADDER[1:], key=lambda rung: abs(rung[0] - width))[1]
        return list(dict.fromkeys((width or d, depth or layers) for d, layers in LADDER))

    def make_shape(self, fields: Options, window: int) -> OwnShape:
        """The shape of a network that will be trained on windows of this length."""
        return self.shape_type(**fields)

    def shortest_window(self, options: Options) -> int:
        """Of the training windows that teach a network with these options to read long texts."""
        return 1

    def recall_mode(self, options: Options) -> str:
        """That of a new network with these options: corpus, document or off."""
        return (options.get("recall") or "corpus") if "recall" in self.settings else "off"

    def recall_spec(self, options: Options) -> RecallSpec | None:
        """That of a new network with these options, if it has recall."""
        is_off = self.recall_mode(options) == "off"
        return None if is_off else options.get("recall_spec") or DEFAULT_SPEC

    def label(self, shape: OwnShape) -> str:
        """What to call the network, in front of its size."""
        return self.name
