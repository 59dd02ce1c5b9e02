"""What training and inference may ask of a language model."""

import abc
import dataclasses
import enum
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from fastweight._errors import InputError
from fastweight._model.shape import RecallingShape, Shape, recall_spec_of
from fastweight._model.state import State, flatten_state, join_states, map_state, unflatten_state
from fastweight._ops.head import IGNORED, head_loss, token_losses
from fastweight._optim.sharding import copy_whole_into
from fastweight._recall.document_memory import DocumentMemory
from fastweight._recall.lookup import Evidence
from fastweight._recall.spelling import Spelling

Features = Any
"""A tensor, or something else that can be indexed by batch and position as one can."""
FusedPass = Callable[[Tensor, Tensor, Evidence | None, float], Tensor]
"""Takes tokens, targets, evidence and a scale. Gives the summed loss, and adds the scale times its
gradient to the parameters' gradients, which must be None or of its own making."""
Logits = npt.NDArray[np.floating]
Drafter = Callable[[Sequence[int], int], list[int]]
"""Takes the tokens that a row has been given so far. Guesses up to so many that will follow."""
_READ_FOR_A_SUGGESTION = 256


class Decoder(Protocol):
    def __call__(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
        """Takes a token for each row, and gives logits [B, vocab] that hold until the next call.

        With `parents`, each token follows that row of the last call, as in a beam search. There
        may then be fewer rows than the decoder began with.
        """


class Role(enum.Enum):
    """How a parameter is trained."""

    MATRIX = enum.auto()
    """A hidden linear map, which Muon can orthogonalise."""
    VECTOR = enum.auto()
    """Gains, biases, gates and tables, whose entries are trained one by one."""
    HEAD = enum.auto()
    """Turns features into logits. It is trained as vectors are, and adapts fastest."""
    FROZEN = enum.auto()
    """Neither trained nor stored: building the network from its seed gives it again."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """How text is put to a network when it is scored or continued."""

    start_token: int | None
    """Goes before each document. With none, a document's first token is not scored."""
    block_limit: int | None = None
    """The most tokens that are scored from one fresh state."""
    heals_prompts: bool = True
    """Whether the last tokens of a prompt may be chosen again."""
    reads_special_tokens: bool = False
    """Whether the spelling of a special token in scored text stands for that token."""
    keeps_line_ends: bool = False
    """Whether files are read with their CR and CRLF, as if by --raw."""


@dataclasses.dataclass(frozen=True)
class Weights:
    """All that a network can be built again from. The tensors may be read on demand."""

    shape: Shape
    seed: int
    frozen_digest: str | None
    tensors: Mapping[str, Tensor]


class Network(nn.Module, abc.ABC):
    """A recurrent language model. The abstract methods are all that a new one has to define.

    It reads tokens into *features* [B, T, ...], which only its own methods can interpret. They
    stand in for the logits, which would be too large to hold for every position at once.
    """

    shape: Shape
    seed: int = 0
    """The seed that it was built from, and that gives the tensors which it does not store."""
    frozen_digest: str | None = None
    """Of the frozen weights, if there are any. It shows that they were built the same again."""
    reading_dtype: torch.dtype = torch.float32
    """The type of the products when it scores text or reads a prompt. The weights stay float32."""
    is_well_read = False
    """Whether it knows much besides its corpus, such as the names in well-known libraries."""
    absorbs_evidence = False
    """Whether its state depends on what recall finds."""

    @abc.abstractmethod
    def features(self, tokens: Tensor, state: State, resets: Tensor) -> tuple[Tensor, State]:
        """The features after each token, and the state after the last."""

    @abc.abstractmethod
    def logits(self, features: Features) -> Tensor:
        """The next token's log-probabilities [..., vocab], up to a constant at each position."""

    @abc.abstractmethod
    def trained_roles(self) -> Mapping[str, Role]:
        """The role of each parameter that is not a vector, by name."""

    def forward(
        self,
        tokens: Tensor,
        state: State = None,
        resets: Tensor | None = None,
        *,
        targets: Tensor | None = None,
        last_target_only: bool = False,
        evidence: Evidence | None = None,
    ) -> tuple[Features, State]:
        """Read `tokens` [B, T] after `state`, giving the features and the new state.

        Everything is forgotten just before each token where `resets` [B, T] is true, which by
        default is at every start token. With `targets` [B, T], the summed loss takes the place of
        the features, so that wrappers and hooks see a whole training pass. `evidence` is what
        recall found for these tokens, if the network has recall.
        """
        if resets is None:
            resets = tokens == self.shape.start_token
        features, state = self.features_given(evidence, tokens, state, resets)
        if targets is None:
            return features, state
        if last_target_only:
            rows = torch.arange(len(targets), device=targets.device)
            last = (targets != IGNORED).sum(1) - 1
            features, targets = features[rows, last], targets[rows, last]
        return self.summed_loss(features, targets), state

    def get_ready(self, may_quantise: bool) -> None:
        """Load what it has not stored itself, in a faster and less exact form if it may."""

    @property
    def keeps_up_with_typing(self) -> bool:
        return True

    def keep_threads(self, count: int) -> None:
        """Go on with so many, where it gains from them, however few torch is given."""

    def first_read(self, ids: npt.NDArray[np.int64]) -> int:
        """Where it starts to read them for a suggestion. Its state keeps little of the rest."""
        return max(0, len(ids) - _READ_FOR_A_SUGGESTION)

    def unread(self, state: State) -> int:
        """How many tokens `absorb` has put off reading, as far as `catch_up` can read them."""
        return 0

    def catch_up(self, state: State, count: int) -> None:
        """Read so many of those, so that a later prediction need not."""

    def fused_pass(self, window: int, dtype: torch.dtype) -> FusedPass | None:
        """A faster way than `forward` and autograd to train on such windows, if there is one."""
        return None

    def features_given(
        self, evidence: Evidence | None, tokens: Tensor, state: State, resets: Tensor
    ) -> tuple[Features, State]:
        return self.features(tokens, state, resets)

    def absorb(
        self, tokens: Tensor, state: State, resets: Tensor, evidence: Evidence | None
    ) -> State:
        """The state after tokens whose features nobody needs."""
        return self(tokens, state, resets, evidence=evidence)[1]

    @property
    def recall_mode(self) -> str:
        """The most that it can recall: corpus, document or off."""
        return self.shape.recall if isinstance(self.shape, RecallingShape) else "off"

    def empty_document(self) -> DocumentMemory | None:
        """Recall's memory before anything is read, if the network has recall."""
        return None

    def learn_spelling(self, spelling: Spelling) -> None:
        """Tell a new network how its tokens are spelled, which recall needs to find words."""

    def log_probs(self, features: Features) -> Tensor:
        logits = self.logits(features)
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def summed_loss(self, features: Features, targets: Tensor) -> Tensor:
        return _losses_of(self.log_probs(features), targets).sum()

    @torch.no_grad()
    def token_losses(self, features: Features, targets: Tensor) -> Tensor:
        """Each target's loss in nats, and 0 where it is `IGNORED`."""
        return _losses_of(self.log_probs(features), targets)

    @torch.no_grad()
    def token_and_subset_losses(
        self, features: Features, targets: Tensor, subset: Tensor
    ) -> Tensor:
        """[2, ...]: `token_losses`, and the loss of learning only that a token of `subset` came."""
        log_probs = self.log_probs(features)
        return torch.stack([_losses_of(log_probs, targets), -log_probs[..., subset].logsumexp(-1)])

    @property
    def conventions(self) -> Conventions:
        return Conventions(start_token=self.shape.start_token)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def decoder(
        self,
        states: Sequence[State],
        evidence: Evidence | None = None,
        drafters: Sequence[Drafter] = (),
    ) -> Decoder:
        """The fastest way to go on from `states`, which have one row each.

        With recall, the caller fills `evidence` [B, 1, ...] in place before each call. A row's
        drafter can save time, and never changes a result.
        """
        return TorchDecoder(self, states, evidence)

    def join(self, states: Sequence[State]) -> State:
        """One state with the rows of several that have read equally much."""
        return join_states(states)

    def block_modules(self) -> list[nn.Module]:
        """The units of sharding and compilation. A pass calls each once, in this order."""
        return []

    def state_tensors(self, state: State) -> dict[str, Tensor]:
        """What a saved memory holds of a state with one row."""
        return flatten_state(state)

    @torch.no_grad()
    def restore_state(self, tensors: Mapping[str, Tensor]) -> State:
        """The state that `state_tensors` made these of."""
        _, like = self(torch.zeros(1, 1, dtype=torch.int64, device=self.device))
        if flatten_state(like).keys() != tensors.keys():
            raise ValueError("its state has other parts than the model's")
        return unflatten_state(tensors, like)

    def count_parameters(self) -> int:
        """Trained or not."""
        return sum(each.numel() for each in self.parameters())

    def parameters_in(self, *roles: Role) -> dict[str, nn.Parameter]:
        trained = self.trained_roles()
        return {
            name: each
            for name, each in self.named_parameters()
            if (trained.get(name, Role.VECTOR) if each.requires_grad else Role.FROZEN) in roles
        }

    def stored_tensors(self) -> dict[str, Tensor]:
        """The trained parameters and the persistent buffers themselves, each under one name."""
        persistent = self.state_dict(keep_vars=True)
        buffers = {name: each for name, each in self.named_buffers() if name in persistent}
        return {**self.parameters_in(Role.MATRIX, Role.VECTOR, Role.HEAD), **buffers}

    def check_fit(
        self,
        tensors: Mapping[str, Tensor],
        frozen: str | None,
        source: Path,
        names: Iterable[str] | None = None,
    ) -> None:
        """Refuse what `source` stored, unless it is of a network like this one in these `names`."""
        own = {name: list(each.shape) for name, each in self.stored_tensors().items()}
        found = {name: list(each.shape) for name, each in tensors.items()}
        for name in sorted(names or own.keys() | found.keys()):
            if own.get(name) != found.get(name):
                raise InputError(
                    f"{source} does not fit its network: {name} is {found.get(name, 'absent')} in "
                    f"the file and {own.get(name, 'absent')} in the network. If a mixer's code has "
                    "changed, go back to the code that trained it. If not, the files are damaged: "
                    "restore them from a copy."
                )
        if frozen != self.frozen_digest:
            raise InputError(
                f"{source} was trained with other frozen weights than its mixers build now. Go "
                "back to the code and the PyTorch release that trained it. A mixer that keeps "
                "such values in buffers has them stored."
            )

    def start_from(self, origin: Weights, source: Path) -> None:
        """Take the weights of a network that is like this one, except perhaps for its recall."""
        own = self.stored_tensors()
        common = [name for name in own if name in origin.tensors]
        is_recall_changed = (self.recall_mode == "off") != (recall_spec_of(origin.shape) is None)
        names = common if is_recall_changed else None
        self.check_fit(origin.tensors, origin.frozen_digest, source, names)
        for name in common:
            copy_whole_into(own[name], origin.tensors[name])

    def load_stored(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.stored_tensors().items():
            copy_whole_into(tensor, tensors[name])


class TorchDecoder:
    """Decodes through `forward`, so it serves any network."""

    def __init__(
        self, network: Network, states: Sequence[State], evidence: Evidence | None = None
    ) -> None:
        self._network, self._device, self._evidence = network, network.device, evidence
        # States that grow with the text differ in size, and cannot share a batch.
        sizes = [{name: x.shape for name, x in flatten_state(each).items()} for each in states]
        are_alike = all(size == sizes[0] for size in sizes)
        self._states = [join_states(states)] if are_alike else list(states)

    @torch.no_grad()
    def __call__(self, tokens: Sequence[int], parents: Sequence[int] | None = None) -> Logits:
        if parents is not None:
            (state,) = self._states  # Branches of one text are alike.
            self._states = [map_state(operator.itemgetter(list(parents)), state)]
        batches = torch.tensor(tokens, device=self._device).view(len(self._states), -1, 1)
        logits = []
        for index, batch in enumerate(batches):
            resets = torch.zeros_like(batch, dtype=torch.bool)
            rows = operator.itemgetter(slice(index * len(batch), (index + 1) * len(batch)))
            evidence, state = self._evidence and self._evidence.map(rows), self._states[index]
            features, self._states[index] = self._network(batch, state, resets, evidence=evidence)
            logits.append(self._network.logits(features[:, 0]))
        return torch.cat(logits).float().cpu().numpy()


def _losses_of(log_probs: Tensor, targets: Tensor) -> Tensor:
    chosen = log_probs.take_along_dim(targets.clamp(min=0)[..., None], -1)[..., 0]
    return torch.where(targets == IGNORED, 0.0, -chosen)


class LinearHeadNetwork(Network):
    """One whose logits are `features @ head.T`, so that its losses can skip the full logits."""

    @property
    @abc.abstractmethod
    def head(self) -> Tensor:
        """The output matrix, [vocab_size, d_model]."""

    def logits(self, features: Tensor) -> Tensor:
        return features @ self.head.T

    def summed_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        return head_loss(features, self.head, targets)

    def token_losses(self, features: Tensor, targets: Tensor) -> Tensor:
        return token_losses(features, self.head, targets)

    @torch.no_grad()
    def token_and_subset_losses(self, features: Tensor, targets: Tensor, subset: Tensor) -> Tensor:
        losses = self.token_losses(features, targets)
        normaliser = losses + (features * self.head[targets.clamp(min=0)]).sum(-1)
        return torch.stack([losses, normaliser - (features @ self.head[subset].T).logsumexp(-1)])
