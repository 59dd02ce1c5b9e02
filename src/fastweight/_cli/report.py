"""`fastweight report`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fastweight._cli.terminal import JsonFlag, show_json, show_result, terminal_progress


def report(
    *runs: Annotated[Path, Parameter(required=True)],
    out: Path | None = None,
    json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page about a run, finished or not, or compare several.

    Args:
        runs: Run folders.
        out: The page. By default report.html in the run, or comparison.html in the first one.
    """
    from fastweight._api.reporting import write_report

    page = write_report(runs, out, terminal_progress())
    if json:
        show_json({"out": str(page), "runs": [str(run) for run in runs]})
    else:
        show_result(str(page))
