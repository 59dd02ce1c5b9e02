import pytest

import fastweight
from support.corpora import write_files
from support.models import prose
from support.server import serving


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """It recalls its corpus, in which each document has a code of its own that comes twice."""
    folder = tmp_path_factory.mktemp("served")
    codes = ("".join(chr(97 + (n * 7919 + 31) // 26**i % 26) for i in range(5)) for n in range(200))
    files = {f"{n}.txt": f"key {code}\n{prose(4, n)}key {code}\n" for n, code in enumerate(codes)}
    shape = {"d_model": 32, "layers": 1, "vocab_size": 330, "precision": "fp32"}
    text = write_files(folder / "text", files)
    return fastweight.train(text, folder / "notes", steps=120, **shape).run


@pytest.fixture(scope="session")
def model(run):
    return fastweight.load(run)


@pytest.fixture(scope="module")
def server(run):
    with serving(run, is_cold=True) as started:
        yield started
