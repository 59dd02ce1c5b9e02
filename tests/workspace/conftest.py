import pytest

import fastweight
from support.corpora import write_files
from support.projects import project


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shape = {"d_model": 32, "layers": 1, "vocab_size": 300, "precision": "fp32", "batch_size": 8}
    text = write_files(folder / "text", project(300, 400))
    return fastweight.train(text, folder / "run", steps=150, **shape).run


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path.resolve() / "project", project())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"
