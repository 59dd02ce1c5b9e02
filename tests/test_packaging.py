"""Builds the source archive and wheels, and uses each wheel in a new environment."""

import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from support.runs import TINY, write_corpus

ROOT = Path(__file__).parents[1]


def build(kind, source, out, **environment):
    command = [
        sys.executable,
        "-m",
        "build",
        f"--{kind}",
        "--no-isolation",
        "--skip-dependency-check",
    ]
    subprocess.run([*command, "--outdir", out, source], check=True, env=os.environ | environment)
    return next(out.glob("fastweight-*"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    with tarfile.open(build("sdist", ROOT, folder / "dist")) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("fastweight-*"))


def build_inputs(root):
    patterns = ("pyproject.toml", "CMakeLists.txt", "csrc/**/*.h", "csrc/**/*.cpp", "src/**/*.py")
    return {path.relative_to(root): path for each in patterns for path in root.glob(each)}


def test_the_source_archive_has_all_that_a_build_reads(source):
    found, expected = (
        {name: path.read_bytes() for name, path in build_inputs(root).items()}
        for root in (source, ROOT)
    )
    assert found == expected


def wheel_with_kernels(source, out):
    """The one that `make setup` built serves until a source changes."""
    last_change = max(path.stat().st_mtime for path in build_inputs(ROOT).values())
    for wheel in Path(sys.prefix, "wheel").glob("*.whl"):
        if wheel.stat().st_mtime > last_change:
            return wheel
    # Optimising would take a minute, and the other tests use optimised kernels.
    return build("wheel", source, out, SKBUILD_CMAKE_BUILD_TYPE="None")


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel_trains_and_generates(source, tmp_path, has_compiler):
    if has_compiler:
        wheel = wheel_with_kernels(source, tmp_path / "dist")
    else:
        wheel = build("wheel", source, tmp_path / "dist", CXX=str(tmp_path / "absent"))
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths(vars={"base": tmp_path / "env", "platbase": tmp_path / "env"})
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(paths["platlib"])
        assert "fastweight/py.typed" in archive.namelist()
    # This lends the dependencies but not the checkout, which only a .pth file would bring in.
    Path(paths["platlib"], "dependencies.pth").write_text(sysconfig.get_path("platlib"))

    libraries = list(Path(paths["platlib"]).glob("fastweight/*.so"))
    assert bool(libraries) == has_compiler
    assert not any(b"libtorch" in x.read_bytes() or b"libc10" in x.read_bytes() for x in libraries)

    def run(*arguments):
        command = [Path(paths["scripts"], "python"), "-m", "fastweight", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    trained = run("train", write_corpus(tmp_path / "notes"), "--out", "run", *TINY, "--steps", 60)
    assert trained.stderr.count("slower PyTorch path") == (not has_compiler)
    generated = run("generate", "run", "--prompt", "a dog", "--temperature", 0, "--json")
    assert json.loads(generated.stdout)["text"].split()[0] in ("sees", "likes", "paints")
