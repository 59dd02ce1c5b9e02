"""The first phase of a run: what the command asks for, settled before any text is read."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fastweight._config import Settings, flag
from fastweight._errors import InputError
from fastweight._files import expand_home
from fastweight._model.architecture import Options
from fastweight._model.architectures import (
    architecture_of,
    find_architecture,
    given_shape,
    recipe_type,
    shape_options,
)
from fastweight._model.recipe import Recipe
from fastweight._model.shape import Shape
from fastweight._plan.preparation_limits import time_left, usual_cpu_work
from fastweight._plan.resuming import revise
from fastweight._plan.run_file import RunFile
from fastweight._progress import Progress
from fastweight._storage.run_folder import RunFolder
from fastweight._text.source import STDIN
from fastweight._train.metrics import Callback, require_tensorboard

if TYPE_CHECKING:
    from fastweight._plan.hardware import Hardware
    from fastweight._storage.model_paths import Origin

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's


@dataclasses.dataclass(frozen=True)
class Request:
    corpus: Sequence[str]
    run: RunFolder
    settings: Settings
    progress: Progress
    started: float
    """When the command began, by `time.monotonic`."""
    callbacks: Sequence[Callback] = ()

    @classmethod
    def of(
        cls, corpus: Iterable[str | os.PathLike[str]], out: str | os.PathLike[str], *rest: Any
    ) -> Self:
        """From paths as users give them."""
        return cls([expand_home(path) for path in corpus], RunFolder(Path(expand_home(out))), *rest)

    @property
    def is_piped(self) -> bool:
        return STDIN in (*self.corpus, *(self.settings.val or ()))


class Intent:
    """A request, resolved against the run that it names and the machine.

    A plain run on the CPU is resolved and prepared without torch, which can load meanwhile.
    """

    def __init__(self, request: Request, stored: RunFile, processes: int) -> None:
        settings = request.settings
        self.request, self.stored, self._processes = request, stored, processes
        self._asked = settings if stored.plan is None else revise(stored.plan, settings)
        if self._asked.tensorboard:
            require_tensorboard()

        self.origin: Origin | None = None
        """The model that a new run fine-tunes."""
        self.shape: Shape | None
        """That of the run, its origin or its base. None leaves it to the recipe."""
        inherited: Options = {}
        if stored.plan is not None:
            self.shape = stored.plan.shape
        elif settings.init_from is not None:
            from fastweight._storage.model_paths import open_origin

            self.origin = open_origin(Path(settings.init_from), settings.tokenizer)
            self.shape = self.origin.weights.shape
            inherited = _inherited(self.shape, settings)
        else:
            self.shape = given_shape(settings)
            inherited = vars(self.shape) if self.shape else {}

        found = architecture_of(self.shape) if self.shape else find_architecture(settings.arch)
        options = {**inherited, **shape_options(found, settings)}
        self.recipe: Recipe = recipe_type(found)(found, settings, options)
        if not self._is_plain_cpu_run():
            device_type, work = self.hardware.device.type, self.hardware.default_work()
            self.recipe = dataclasses.replace(
                self.recipe, device_type=device_type, processes=processes, default_work=work
            )
        if stored.plan is None:
            self.recipe.check()

    def _is_plain_cpu_run(self) -> bool:
        """A budget is not plain, for what torch holds counts against it."""
        may_have_gpu = sys.platform != "linux" or any(map(os.path.exists, _GPU_FILES))
        device = self._asked.device or "auto"
        is_on_cpu = device == "cpu" or (device == "auto" and not may_have_gpu)
        return is_on_cpu and self._processes == 1 and self._asked.memory_budget is None

    @functools.cached_property
    def hardware(self) -> "Hardware":
        from fastweight._plan.hardware import Hardware

        return Hardware.find(self._asked, self.recipe.architecture, self._processes)

    def timed_recipe(self, *, may_guess: bool = False) -> Recipe:
        """For a new run: the recipe with the work that fits into what is now left of `--time`."""
        if (seconds := self.request.settings.time) is None:
            return self.recipe
        is_guessed = may_guess and self.recipe.device_type == "cpu" and self._processes == 1
        speed = usual_cpu_work(1) if is_guessed else self._measured_speed
        return dataclasses.replace(
            self.recipe,
            work=speed * time_left(seconds, self.request.started),
            other_cost=1.0 if is_guessed else self.hardware.other_cost(speed),
        )

    @functools.cached_property
    def _measured_speed(self) -> float:
        """In FLOPs a second. Measuring takes up to 2 s."""
        recipe, request = self.recipe, self.request
        smallest = recipe.shape(recipe.architecture.sizes(recipe.options)[0], 1, 0)
        hardware = self.hardware.suited_to(self._asked, smallest, recipe.window(smallest.d_model))
        left = time_left(request.settings.time or 0, request.started)
        return hardware.work_within(left) / left


def _inherited(shape: Shape, settings: Settings) -> Options:
    """The fields of a shape that is fine-tuned. Flags may change only how it is trained."""
    architecture = architecture_of(shape)
    fixed = {name: getattr(shape, name) for name in architecture.settings}
    for name, value in (fixed | {"arch": architecture.name}).items():
        given = getattr(settings, name)
        if given not in (None, value) and name not in architecture.training_settings:
            has = "was made without it" if value is None else f"has {value}"
            raise InputError(
                f"{flag(name)} is {given}, but the model of --init-from {has}. "
                f"Leave out {flag(name)}."
            )
    # As with any new run, only the flag turns recall off.
    return vars(shape) | ({"recall": "corpus"} if fixed.get("recall") == "off" else {})
