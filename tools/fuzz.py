"""Fuzzes one of our parsers with atheris: python tools/fuzz.py TARGET FOLDER [SECONDS]

FOLDER keeps the inputs that reached new code, and in findings/ one for each distinct failure.
"""

import logging
import sys
import traceback
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
logging.getLogger("fastweight").addHandler(logging.NullHandler())


def fuzz(name: str, folder: Path, seconds: int) -> None:
    inputs, findings = folder / "inputs", folder / "findings"
    for each in (inputs, findings):
        each.mkdir(parents=True, exist_ok=True)
    with atheris.instrument_imports(include=["fastweight"]):
        from support.fuzz_targets import TARGETS

        target = TARGETS[name]
        for number, data in enumerate(target.starting_inputs()):
            (inputs / f"seed-{number}").write_bytes(data)
            attempt(target, data, findings)  # Some targets import what they need on first use.
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=8192", "-seed=1"]
    options = [*limits, f"-artifact_prefix={findings}/", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(inputs), *options], lambda x: attempt(target, x, findings))
    atheris.Fuzz()


def attempt(target, data: bytes, findings: Path) -> None:
    """Goes on after a failure, so that the first does not hide the others."""
    try:
        target(data)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        path = findings / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)
            path.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")


if __name__ == "__main__":
    fuzz(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 600)
