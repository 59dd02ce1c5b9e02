"""What must hold of every mixer, tried on random inputs. A broken law is an AssertionError."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastweight._errors import InputError
from fastweight._model.mixers.registry import find_mixer
from fastweight._model.network import Network
from fastweight._model.shape import TTTShape
from fastweight._model.state import State, flatten_state

# Long enough to cross the edges of the chunks in which fast layers work, and a multiple of none.
_BATCH, _LENGTH = 3, 149
_PLACES = (1, 2, 16, 37, 64, 131, _LENGTH - 1)
_FAR_PAST_ROUNDING = 0.01


def check_laws(name: str, shape: TTTShape, network: Network, tolerance: float) -> None:
    """`network` is a new one of that shape, and is left with other weights."""
    with _trial_of(name, shape, tolerance) as trial:
        trial.output_is_usable()
        # A layer often takes another path in training, which is where a leak does its harm.
        for is_training in (False, True):
            trial.mixer.train(is_training)
            trial.is_causal()
            trial.resets_forget()
        trial.mixer.eval()
        trial.resets_start_afresh()
        trial.rows_are_independent()
        trial.splits_equal_the_whole()
        trial.decoding_equals_forward(network.eval())


def refuse_looking_ahead(name: str, shape: TTTShape) -> None:
    """Of all the faults, only this one would not show: the loss would just be too good."""
    with _trial_of(name, shape, _FAR_PAST_ROUNDING) as trial:
        try:
            for is_training in (False, True):
                trial.mixer.train(is_training)
                trial.is_causal(places=(2, 37))
        except AssertionError as error:
            raise InputError(f"{error} It would see the tokens that it predicts.") from None


@contextlib.contextmanager
def _trial_of(name: str, shape: TTTShape, tolerance: float) -> Iterator["_Trial"]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        _perturb(mixer := copy.deepcopy(find_mixer(name).build(shape)).eval())
        yield _Trial(name, mixer, torch.randn(_BATCH, _LENGTH, shape.d_model), tolerance)


def _perturb(module: nn.Module) -> None:
    """Many layers start with an output of zero, which obeys any law."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))


def _resets_at(*places: int) -> Tensor:
    resets = torch.zeros(_BATCH, _LENGTH, dtype=torch.bool)
    resets[:, list(places)] = True
    return resets


def _scattered_resets() -> Tensor:
    """Many in the first row, few in the second and none in the last."""
    return torch.rand(_BATCH, _LENGTH) < torch.tensor([[0.2], [0.03], [0.0]])


@dataclasses.dataclass(frozen=True)
class _Trial:
    name: str
    mixer: nn.Module
    x: Tensor
    tolerance: float

    def _run(self, x: Tensor, resets: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Each call meets the same dropout, and the buffers as they were at first."""
        mixer = copy.deepcopy(self.mixer) if self.mixer.training else self.mixer
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            return mixer(x, state, resets)

    def _fail(self, law: str, fault: str) -> AssertionError:
        mode = " in training mode" if self.mixer.training else ""
        return AssertionError(f"The mixer {self.name!r} fails the check of {law}{mode}: {fault}.")

    def _expect(self, found: Tensor, expected: Tensor, law: str, fault: str) -> None:
        error = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
        if not error <= self.tolerance:
            raise self._fail(law, f"{fault} (by {error:.2g}, where {self.tolerance:g} is allowed)")

    def output_is_usable(self) -> None:
        y, _ = self._run(self.x, _resets_at())
        if not (y.isfinite().all() and y.any()):
            raise self._fail("its output", "for a random input it is all zero, or not finite")
        first, second = (self.mixer(self.x, None, _resets_at())[0] for _ in range(2))
        self._expect(second, first, "its output", "in eval mode, one input gives two outputs")

    def is_causal(self, places: tuple[int, ...] = _PLACES) -> None:
        resets = _scattered_resets()
        whole, _ = self._run(self.x, resets)
        for place in places:
            x, other_resets = self.x.clone(), resets.clone()
            x[:, place:].normal_()
            other_resets[:, place] ^= True
            y, _ = self._run(x, other_resets)
            fault = f"the input from position {place} on changed the output before it"
            self._expect(y[:, :place], whole[:, :place], "causality", fault)

    def resets_forget(self) -> None:
        for place in _PLACES:
            x = self.x.clone()
            x[:, :place].normal_()
            first, second = (self._run(each, _resets_at(place))[0] for each in (self.x, x))
            fault = f"the input before a reset at position {place} changed the output after it"
            self._expect(second[:, place:], first[:, place:], "resets", fault)

    def resets_start_afresh(self) -> None:
        _, used = self._run(self.x, _resets_at())
        for place in (0, *_PLACES):
            y, _ = self._run(self.x, _resets_at(place), used)
            fresh, _ = self._run(self.x[:, place:].contiguous(), _resets_at()[:, place:].clone())
            fault = f"the output after a reset at position {place} differs from that with no state"
            self._expect(y[:, place:], fresh, "resets", fault)

    def rows_are_independent(self) -> None:
        resets = _scattered_resets()
        alone = [self._run(*row)[0] for row in zip(self.x.split(1), resets.split(1), strict=True)]
        fault = "a row gives another output alone than in a batch"
        self._expect(torch.cat(alone), self._run(self.x, resets)[0], "batches", fault)

    def splits_equal_the_whole(self) -> None:
        resets = _scattered_resets()
        whole, _ = self._run(self.x, resets)
        for cuts in (*([place] for place in _PLACES), _PLACES, range(1, _LENGTH)):
            pieces, state = [], None
            for start, stop in itertools.pairwise([0, *cuts, _LENGTH]):
                x, marks = (each[:, start:stop].contiguous() for each in (self.x, resets))
                y, state = self._run(x, marks, state)
                pieces.append(y)
            where = f"position {cuts[0]}" if len(cuts) == 1 else f"{len(cuts)} positions"
            fault = f"a sequence that is split at {where} gives another output than the whole"
            self._expect(torch.cat(pieces, 1), whole, "splits", fault)

    def decoding_equals_forward(self, network: Network) -> None:
        """In a whole network, after prompts of unequal lengths whose states were stored."""
        _perturb(network)
        tokens = torch.randint(1, network.shape.vocab_size, (_BATCH, _LENGTH))
        expected = network.logits(network(tokens)[0])
        rows, prompts = torch.arange(_BATCH), torch.tensor([1, 19, 70])
        states = [network(tokens[row, None, : prompts[row]])[1] for row in rows]
        decode = network.decoder([network.restore_state(flatten_state(each)) for each in states])
        for step in range(40):
            logits = torch.tensor(decode(tokens[rows, prompts + step].tolist()))
            fault = f"decoding step {step + 1} gives other logits than a forward pass"
            self._expect(logits, expected[rows, prompts + step], "decoding", fault)
