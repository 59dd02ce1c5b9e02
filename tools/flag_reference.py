"""Writes docs/flags.md from the commands' own help. Run it as `python tools/flag_reference.py`."""

import re
from pathlib import Path

from fastweight._cli.app import COMMANDS, _build_app

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
INTRODUCTION = """\
# Commands and flags

`python tools/flag_reference.py` writes this page from the code. Do not edit it by hand.
`fastweight COMMAND --help` prints one command's section, and `fastweight --version` the version.

"""


def render() -> str:
    # Naming every command gives each its whole help, rather than its one-line summary.
    page = _build_app(list(COMMANDS)).generate_docs(output_format="markdown")
    # The list of commands links to every section, so the table of contents above it adds nothing.
    _, commands = page.split("**Commands**:\n\n")
    # A help text keeps its docstring's line breaks and indents.
    return INTRODUCTION + re.sub(r"\n +", " ", commands).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
