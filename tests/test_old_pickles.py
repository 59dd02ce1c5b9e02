"""Public objects that users pickled before the private modules moved."""

import pickle
import runpy
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent / "fixtures" / "pickles"
PICKLE = FOLDER / "first-release.pickle"


def test_they_load_and_the_sampler_goes_on():
    sampler, *results = pickle.loads(PICKLE.read_bytes())
    expected_sampler, *expected = runpy.run_path(str(FOLDER / "make.py"))["public_objects"]()
    assert results == expected
    assert list(sampler) == list(expected_sampler) != []


def test_they_load_in_a_program_that_has_not_imported_fastweight():
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], input=PICKLE.read_bytes()).strip()
        == b"4"
    )
