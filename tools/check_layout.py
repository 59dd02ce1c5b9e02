"""Checks the rules of the layout that import-linter cannot. `make lint` runs it.

python tools/check_layout.py src/fastweight
"""

import ast
import collections
import sys
from collections.abc import Iterator
from pathlib import Path

# `_model` holds the architectures, and the other two exist for Axiom alone.
MAY_KNOW = ("_model/", "_axiom_trainer/", "_storage/axiom/")
# These list the flags' choices, and `nn` publishes the layers.
MAY_NAME = ("_config.py", "_cli/export.py", "_export/model_export.py")
MAY_IMPORT = ("nn.py", "_api/conformance.py")
NAMES = {"ttt", "axiom", "delta", "attention"}
# All that the rest may see of `_model`. A new module is private to it until it is listed here.
PROTOCOLS = {
    "architecture",
    "architectures",
    "building",
    "costs",
    "decoder",
    "digest",
    "network",
    "recall",
    "state",
}
COMMON_NAMES = {"fastweight._model.shape.Shape"}
# The forms of an operation, and the parts that every package has.
SHARED_STEMS = {"__init__", "reference", "portable", "native", "cpu", "cuda"}


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _is_private_to_model(name: str) -> bool:
    parts = name.split(".")
    if "_model" not in parts or name in COMMON_NAMES:
        return False
    inside = parts[parts.index("_model") + 1 :]
    return not inside or inside[0] not in PROTOCOLS


def _is_architecture(node: ast.AST) -> bool:
    """Whether the expression is an architecture's name, as `plan.arch` is."""
    match node:
        case ast.Name("arch") | ast.Attribute(attr="arch"):
            return True
        case ast.Subscript(slice=ast.Constant("arch")):
            return True
    return False


def knowledge_of_architectures(name: str, tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        place = f"{name}:{getattr(node, 'lineno', 0)}"
        for imported in filter(_is_private_to_model, _imported(node)):
            if name not in MAY_IMPORT:
                yield f"{place} imports {imported}. Ask the Network or its Architecture instead."
        if isinstance(node, ast.Constant) and node.value in NAMES and name not in MAY_NAME:
            yield f"{place} names {node.value!r}. Ask the Network or its Architecture instead."
        match node:
            case ast.Compare(left, _, others) if any(map(_is_architecture, [left, *others])):
                yield f"{place} branches on the architecture."
            case ast.Match(key) | ast.Subscript(slice=key) if _is_architecture(key):
                yield f"{place} branches on the architecture."


def find_faults(package: Path) -> Iterator[str]:
    homes = collections.defaultdict(list)
    for path in sorted(package.rglob("*.py")):
        name, tree = path.relative_to(package).as_posix(), ast.parse(path.read_bytes())
        if not name.startswith((*MAY_KNOW, "_ops/")):
            yield from knowledge_of_architectures(name, tree)
        if path.stem not in SHARED_STEMS:
            homes[f"module {path.stem}"].append(name)
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[f"class {node.name}"].append(name)
    for what, names in homes.items():
        if len(names) > 1:
            yield f"The {what} is in both {' and '.join(names)}. Rename one."


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]))) or None)
