"""The architectures and their recipes, by the name that `--arch` and stored models give them."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import Any

from fastweight._config import Settings, flag
from fastweight._errors import InputError
from fastweight._model.architecture import Architecture, Options
from fastweight._model.pretrained.architecture import BaseRecipe, PretrainedArchitecture
from fastweight._model.recipe import Recipe
from fastweight._model.shape import Shape

# The classes go by name, so that one may live in a package that depends on this one.
_FAMILIES = {
    "ttt": ("fastweight._model.ttt_architecture:TTTArchitecture", Recipe),
    "axiom": ("fastweight._axiom.architecture:AxiomArchitecture", Recipe),
    "pretrained": (f"{PretrainedArchitecture.__module__}:PretrainedArchitecture", BaseRecipe),
}


@functools.cache
def find_architecture(name: str | None) -> Architecture[Any]:
    """None gives the default."""
    if (family := _FAMILIES.get(name or "ttt")) is None:
        raise InputError(f"This release does not know the architecture {name!r}. Upgrade it.")
    return pkgutil.resolve_name(family[0])()


def architecture_of(shape: Shape) -> Architecture[Any]:
    each = map(find_architecture, _FAMILIES)
    return next(one for one in each if isinstance(shape, one.shape_type))


def recipe_type(architecture: Architecture[Any]) -> type[Recipe]:
    return _FAMILIES[architecture.name][1]


def given_shape(settings: Settings) -> Shape | None:
    """The shape, if the settings name a model that comes with one. It is downloaded if need be."""
    return None if settings.base is None else PretrainedArchitecture().describe(settings.base)


def read_shape(arch: str, fields: Mapping[str, Any]) -> Shape:
    """From what `Shape.to_json` or `upgrade_shape` gives."""
    return find_architecture(arch).shape_type.from_json(fields)


def shape_options(chosen: Architecture[Any], settings: Settings) -> Options:
    """The given settings that are fields of a shape. The chosen architecture must have them all."""
    given = settings.given()
    for other in map(find_architecture, _FAMILIES):
        if foreign := sorted(given.keys() & set(other.settings) - set(chosen.settings)):
            is_choice = PretrainedArchitecture.name not in (chosen.name, other.name)
            cure = f", or give --arch {other.name}" if is_choice else ""
            raise InputError(f"{flag(foreign[0])} means nothing to {chosen.name}. Drop it{cure}.")
    return {name: given[name] for name in chosen.settings if name in given}
