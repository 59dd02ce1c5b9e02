"""The layout check that `make lint` runs finds what it is there to find."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[1] / "tools" / "check_layout.py"


def check(folder, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    return subprocess.run([sys.executable, TOOL, folder], capture_output=True, text=True)


@pytest.mark.parametrize(
    "code",
    [
        "from fastweight._model.ttt import TTTNetwork",
        "from fastweight._model import axiom",
        "from .._model.shape import TTTShape",
        "import fastweight._model.mixers.delta",
        "is_axiom = architecture.name == 'axiom'",
        "is_same = plan.arch != other",
        "cost = COSTS[config['arch']]",
        "match arch:\n    case _: pass",
    ],
)
def test_only_the_model_may_know_an_architecture(tmp_path, code):
    assert check(tmp_path, {"_model/inside.py": code}).returncode == 0
    outcome = check(tmp_path, {"_train/outside.py": code})
    assert outcome.returncode == 1
    assert outcome.stderr.startswith("_train/outside.py:1 ")


def test_modules_and_classes_have_names_of_their_own(tmp_path):
    outcome = check(tmp_path, dict.fromkeys(["_a/memory.py", "_b/memory.py"], "class Step: ..."))
    assert "module memory is in both" in outcome.stderr
    assert "class Step is in both" in outcome.stderr
