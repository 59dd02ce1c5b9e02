"""The layout check that `make lint` runs finds what it is there to find."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[1] / "tools" / "check_layout.py"


def check(folder, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
    return subprocess.run([sys.executable, TOOL, folder], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("home", "code"),
    [
        ("_model/a.py", "from fastweight._model.ttt_network import TTTNetwork"),
        ("_model/a.py", "from .._model.shape import TTTShape"),
        ("_model/a.py", "import fastweight._model.mixers.delta"),
        ("_model/a.py", "is_same = config['arch'] != other"),
        ("_model/a.py", "cost = COSTS[config['arch']]"),
        ("_model/a.py", "match arch:\n    case _: pass"),
        ("_axiom/a.py", "is_theirs = format == 'axiom'"),
        ("_axiom/a.py", "def is_axiom_file(path): ..."),
        ("_axiom/a.py", "files = [x for x in paths if x.suffix == '.bin']"),
        ("_model/pretrained/a.py", "rate = 1 if settings.base else 2"),
        ("_model/pretrained/a.py", "is_slow = recipe.has_frozen_base"),
        ("_model/pretrained/a.py", "is_slow = isinstance(shape, PretrainedShape)"),
        ("_versioned_files.py", "is_early = content['version'] < 7"),
        ("_tokens/reading_rules.py", "salt = cache.reading > 1 and 'x'"),
    ],
)
def test_only_its_own_code_may_know_of_a_special_case(tmp_path, home, code):
    assert check(tmp_path, {home: code}).returncode == 0
    outcome = check(tmp_path, {"_train/outside.py": code})
    assert outcome.returncode == 1
    assert outcome.stderr.startswith("_train/outside.py:1 ")


def test_a_format_may_look_at_its_version_only_to_upgrade(tmp_path):
    code = "def {}(old):\n    return old if old['version'] == VERSION else {{}}"
    assert check(tmp_path, {"_storage/a.py": code.format("upgrade")}).returncode == 0
    assert "an old version" in check(tmp_path, {"_storage/a.py": code.format("read")}).stderr


def test_the_core_may_name_a_package_in_a_table_or_a_message(tmp_path):
    code = "HOMES = {'axiom': 'fastweight._axiom.stored:export'}\nprint('Give an Axiom file.')"
    assert check(tmp_path, {"_export/a.py": code}).returncode == 0
