import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("columns", ["20", "200"])
def test_the_flag_reference_is_current_at_any_terminal_width(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    tool = runpy.run_path(str(ROOT / "tools" / "flag_reference.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["render"](), (
        "docs/flags.md is stale. Regenerate it with: .venv/bin/python tools/flag_reference.py"
    )
