"""The names by which pickles know the public classes: public ones now, and private ones before."""

import functools
import importlib
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType

# Modules that a release's pickles name, and where their classes are. One that still exists wins.
_HOMES = {
    "fastweight._checkpoint": "fastweight.checkpoint",
    "fastweight._checkpoint.step_folder": "fastweight.checkpoint",
    "fastweight._data": "fastweight.data",
    "fastweight._data.positions": "fastweight._order.epoch_positions",
    "fastweight._data.sampler": "fastweight.data",
    "fastweight._data.sampler_state": "fastweight._order.sampler",
    "fastweight._inference.evaluate": "fastweight",
    "fastweight._inference.lines": "fastweight",
    "fastweight._model.ttt": "fastweight.nn",
    "fastweight._order.sampler_state": "fastweight._order.sampler",
    "fastweight._storage.checkpoint_folder": "fastweight.checkpoint",
    "fastweight._train.summary": "fastweight",
}
FORMER_STATE_NAMES = (
    "fastweight._model.ttt.LayerState",
    "fastweight._model.mixers.delta.LayerState",
    "fastweight._model.mixers.mini_batch_ttt.MiniBatchState",
)
"""`torch.load` goes by a list of names, and imports nothing."""


def publish(module: str, members: Iterable[object]) -> None:
    """Make the classes among `members` pickle as those of the public `module`."""
    for member in members:
        if isinstance(member, type):
            member.__module__ = module


class MovedModules:
    """A finder and loader for `sys.meta_path`, whose modules pass every lookup on."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_HOMES[module.__name__])
        vars(module)["__getattr__"] = functools.partial(getattr, home)
