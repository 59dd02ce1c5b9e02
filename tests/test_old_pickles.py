"""What users pickled with each release still loads, and new pickles hold the public names."""

import importlib
import io
import pickle
import runpy
import subprocess
from pathlib import Path

import pytest
import torch

from support.models import random_model, save
from support.warm import warm_python

FOLDER = Path(__file__).parent / "fixtures" / "pickles"
MAKER = runpy.run_path(str(FOLDER / "make_each_class.py"))
PUBLIC = ("", ".nn", ".optim", ".data", ".checkpoint", ".testing")
each_release = pytest.mark.parametrize("release", ["first-release", "second-release"])


def public_classes():
    for module in (importlib.import_module(f"fastweight{each}") for each in PUBLIC):
        for name in module.__all__:
            if isinstance(member := getattr(module, name), type):
                yield module.__name__, name, member


def test_the_first_releases_results_load_and_its_sampler_goes_on():
    sampler, *results = pickle.loads((FOLDER / "first-release.pickle").read_bytes())
    expected_sampler, *expected = runpy.run_path(str(FOLDER / "make.py"))["public_objects"]()
    assert results == expected
    assert list(sampler) == list(expected_sampler) != []


@each_release
def test_each_class_loads_and_goes_on_as_it_did(release):
    objects, expected = torch.load(FOLDER / f"{release}-classes.pt", weights_only=False)
    new = MAKER["one_of_each"]()
    assert objects["values"] == new["values"]
    assert repr(objects["errors"]) == repr(new["errors"])
    torch.testing.assert_close(MAKER["go_on"](objects), expected)


@each_release
def test_states_load_with_weights_only_and_so_do_new_ones(release):
    old = torch.load(FOLDER / f"{release}-states.pt", weights_only=True)
    torch.save(new := MAKER["one_of_each"]()["states"][: len(old)], file := io.BytesIO())
    for loaded in (old, torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
        assert list(map(type, loaded)) == list(map(type, new))
        torch.testing.assert_close(loaded, new)


def test_every_public_class_pickles_under_its_public_name():
    classes = list(public_classes())
    assert len(classes) >= 22
    for module, name, member in classes:
        pickled = pickle.dumps(member, protocol=0)
        assert pickled.startswith(f"c{module}\n{name}\n".encode())
        assert pickle.loads(pickled) is member


def test_they_load_in_a_program_that_has_not_imported_fastweight():
    program = """if True:
        import pickle, sys, torch
        with open(f"{sys.argv[1]}/first-release.pickle", "rb") as file:
            assert len(pickle.load(file)) == 4
        for release in ("first", "second"):
            torch.load(f"{sys.argv[1]}/{release}-release-classes.pt", weights_only=False)
    """
    subprocess.run([warm_python(), "-c", program, FOLDER], check=True)


def test_results_have_their_public_names_though_the_program_never_names_them(tmp_path):
    program = """if True:
        import pickle, sys, fastweight
        model = fastweight.load(sys.argv[1])
        results = model.evaluate(text="a b"), *model.score(text="a b"), model.read(text="a b")
        print(*(pickle.dumps(type(each), protocol=0).split()[0].decode() for each in results))
    """
    model = save(random_model(), tmp_path / "model")
    told = subprocess.check_output([warm_python(), "-c", program, model], text=True)
    assert told.split() == ["cfastweight"] * 3
