import pytest

from support.corpora import read, write_files


@pytest.fixture
def read_file(tmp_path):
    return lambda name, content, **options: read(
        write_files(tmp_path, {name: content}) / name, **options
    )
