"""Made-up projects, in which each function has a name of its own that is called from afar."""

import random
import shutil

from fastweight._text.read_options import ReadOptions
from fastweight._workspace.model_cache import Entry, Record
from fastweight._workspace.tree import Tree


def made_up(seed):
    rng = random.Random(seed)
    return "".join(rng.choice("bcdfghklmnprstvz") + rng.choice("aeiou") for _ in range(5))


def calls(name, times=3):
    return "".join(f"    value = {name}(value, {number})\n" for number in range(times))


def module(seed, functions=40):
    rng = random.Random(seed)
    bodies = ("".join(calls(made_up(rng.randrange(functions)), 1) for _ in "abc") for _ in "ab")
    return "".join(f"def {made_up(rng.random())}(value):\n{x}    return value\n\n" for x in bodies)


def project(files=40, functions=40):
    return {f"src/part{n % 3}/m{n}.py": module(n, functions) for n in range(files)}


def beginning(name):
    """A new file up to the middle of a call."""
    return f"def main(value):\n    value = {name[:6]}"


def scanned(root, warn=print, **options):
    tree = Tree(str(root), ReadOptions(**options), root / "cache", warn)
    tree.look_again([tree.root])
    return tree


def put_in_cache(cache, root, run, is_quick=False, **options):
    """As if the model had been trained for this folder."""
    name = Entry.of(str(root), ReadOptions(**options)).path.name
    folder = shutil.copytree(run / "best", cache / "fastweight" / "folders" / name / "model-0")
    Record.of(scanned(root, **options).saved, is_quick).write(folder)
    return folder
