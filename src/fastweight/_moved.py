"""Lets users' pickles of public objects load after the private modules in them have moved."""

import functools
import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

_HOMES = {
    "fastweight._data": "fastweight._order",
    "fastweight._data.positions": "fastweight._order.epoch_positions",
    "fastweight._data.sampler": "fastweight._order.sampler",
    "fastweight._data.sampler_state": "fastweight._order.sampler_state",
    "fastweight._inference.evaluate": "fastweight._inference.scoring.evaluation",
    "fastweight._inference.lines": "fastweight._inference.scoring.lines",
    "fastweight._train.summary": "fastweight._train.run_summary",
}


class MovedModules:
    """A finder and loader for `sys.meta_path`, whose modules pass every lookup on."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _HOMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(_HOMES[module.__name__])
        vars(module)["__getattr__"] = functools.partial(getattr, home)
