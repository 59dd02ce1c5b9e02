"""Checks the rules of the layout that import-linter cannot. `make lint` runs it.

python tools/check_layout.py src/fastweight
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Topic(NamedTuple):
    """Something that only its own code may branch on."""

    what: str
    homes: tuple[str, ...]
    """The folders, files and functions (as `:name`) that may know of it, by how they begin."""
    in_a_condition: str
    """A pattern that the source of no other comparison, condition or key may have."""
    in_a_name: str = r"(?!)"
    """One that no other name or import may have."""


_REGISTRY = "_model/architectures.py"
TOPICS = (
    Topic("Axiom", ("_axiom/",), r"(?i)axiom|\.bin\b", r"(?i)axiom"),
    Topic(
        "a frozen base",
        ("_model/pretrained/", _REGISTRY),
        r"\.base\b|'base'|'pretrained'",
        r"(?i)frozen_?base|pretrained(\.|shape|network|architecture)|BaseRecipe",
    ),
    Topic(
        "the architecture",
        ("_model/", "_axiom/", ":upgrade", "nn.py", "_api/conformance.py"),
        r"\barch\b|'(ttt|delta|attention)'|architecture\.name",
        r"TTT[A-Z]|_model\.(mixers|ttt)",
    ),
    Topic(
        "an old version",
        (":upgrade", "_versioned_files.py", "_tokens/reading_rules.py", ":check_state"),
        r"'(format_)?version'|(?<!#)\bversion\b(?!\.)|VERSION\b|\breading [<>=!]",
    ),
)


def _conditions(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Compare():
            return [node]
        case ast.If(test) | ast.IfExp(test) | ast.While(test):
            return [test]
        case ast.BoolOp(values=values):
            return [*values[:-1]]
        case ast.comprehension(ifs=tests):
            return [*tests]
        case ast.Match(subject, cases):
            return [subject, *(case.pattern for case in cases)]
        case ast.Subscript(slice=key) if not isinstance(key, ast.Constant | ast.Tuple):
            return [key]
    return []


def _names(node: ast.AST) -> list[str]:
    match node:
        case ast.ImportFrom(module, aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
        case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name) | ast.arg(name):
            return [name]
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
    return []


def find_faults(file: str, node: ast.AST, topics: list[Topic]) -> Iterator[str]:
    place = f":{node.name.lstrip('_')}" if isinstance(node, ast.FunctionDef) else file
    topics = [topic for topic in topics if not place.startswith(topic.homes)]
    for topic in topics:
        for condition in _conditions(node):
            if re.search(topic.in_a_condition, ast.unparse(condition)):
                yield f"{file}:{condition.lineno} branches on {topic.what}."
        if any(re.search(topic.in_a_name, name) for name in _names(node)):
            yield f"{file}:{node.lineno} knows of {topic.what}."
    for child in ast.iter_child_nodes(node):
        yield from find_faults(file, child, topics)


def check(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*.py")):
        file = path.relative_to(package).as_posix()
        yield from find_faults(file, ast.parse(path.read_bytes()), list(TOPICS))


if __name__ == "__main__":
    sys.exit("\n".join(dict.fromkeys(check(Path(sys.argv[1])))) or None)
