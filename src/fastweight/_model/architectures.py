"""The architectures, by the name that `--arch` and stored models give them."""

from collections.abc import Mapping
from typing import Any

from fastweight._axiom.architecture import AxiomArchitecture
from fastweight._config import Settings, flag
from fastweight._errors import InputError
from fastweight._model.architecture import Architecture
from fastweight._model.pretrained.pretrained_architecture import PretrainedArchitecture
from fastweight._model.shape import Shape
from fastweight._model.ttt_architecture import TTTArchitecture

_PRETRAINED = PretrainedArchitecture()
_ALL: tuple[Architecture[Any], ...] = (TTTArchitecture(), AxiomArchitecture(), _PRETRAINED)


def find_architecture(name: str | None) -> Architecture[Any]:
    """None gives the default."""
    for architecture in _ALL:
        if name in (None, architecture.name):
            return architecture
    raise InputError(f"This release does not know the architecture {name!r}. Upgrade it.")


def architecture_of(shape: Shape) -> Architecture[Any]:
    return next(each for each in _ALL if isinstance(shape, each.shape_type))


def shape_on_base(name: str) -> Shape:
    """That of a new network on the model that `--base` names, which is downloaded if need be."""
    return _PRETRAINED.describe(name)


def read_shape(arch: str, fields: Mapping[str, Any]) -> Shape:
    """From stored fields. Those that are newer than the file take their defaults."""
    return find_architecture(arch).shape_type(**fields)


def shape_settings(settings: Settings) -> dict[str, Any]:
    """The given settings that are fields of a shape. The chosen architecture must have them all."""
    chosen, given = find_architecture(settings.arch), settings.given()
    for other in _ALL:
        if foreign := sorted(given.keys() & set(other.settings) - set(chosen.settings)):
            cure = "" if _PRETRAINED in (chosen, other) else f", or give --arch {other.name}"
            raise InputError(f"{flag(foreign[0])} means nothing to {chosen.name}. Drop it{cure}.")
    return {name: given[name] for name in chosen.settings if name in given}
