"""Models whose recall differs, side by side."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import fastweight as api
from fastweight._model import architecture
from fastweight._model.shape import upgrade_shape
from fastweight._recall import contexts
from fastweight._recall.compiled import is_compiled
from fastweight._recall.spec import DEFAULT_SPEC, FIRST_SPEC, RecallSpec
from fastweight._storage import model_folder
from fastweight._storage.tensor_files import read_noted_tensors, write_tensors
from support.commands import fastweight, fastweight_json, refusal
from support.context_definitions import value_of
from support.models import plain_losses, prose, random_model, tokenizer
from support.tolerances import MEAN_LOSS_ROUNDING

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXT, OLD_RUN = FIXTURES / "run-v1" / "counting.txt", FIXTURES / "run-v8" / "recall"
SMALL = {"d_model": 8, "layers": 1, "window": 16, "steps": 4, "precision": "fp32"}


class Earlier(contexts.Context):
    """The token that lies `length` back, whatever came after it."""

    kind = "earlier"

    def hashes(self, text):
        is_cut = sum(text.back(text.tokens < 0, steps) for steps in range(self.length - 1)) > 0
        return (text.back(text.tokens, self.length - 1) + 2.0**32).astype("uint64") * ~is_cut


@value_of.register(Earlier)
def _(context, last, vocabulary):
    return last[0] if len(last) == context.length else None


@pytest.fixture
def new_default(monkeypatch):
    added = {"contexts": (*DEFAULT_SPEC.contexts, Earlier(2)), "places": (*DEFAULT_SPEC.places, 36)}
    spec = dataclasses.replace(DEFAULT_SPEC, **added)
    monkeypatch.setitem(contexts.KINDS, Earlier.kind, Earlier)
    monkeypatch.setattr(architecture, "DEFAULT_SPEC", spec)
    return spec


def test_a_made_up_context_trains_and_older_models_go_on_as_they_were(new_default, tmp_path):
    (val := tmp_path / "val.txt").write_text("three two one " * 20)
    model = api.load(api.train(TEXT, tmp_path / "run", val=val, **SMALL).run, recall="corpus")
    assert model._network.shape.recall_spec == new_default
    assert model._network.recall.trust[-16:-8].any()  # Its slots were hit, and have learned.
    assert model.evaluate(val).loss == pytest.approx(model._stored.val_loss, abs=MEAN_LOSS_ROUNDING)
    for name in ("run-v1/ttt", "run-v8/recall", "run-v8-ttt-layers/ttt-layers"):
        expected = json.loads((FIXTURES / name).with_name("expected.json").read_text())
        loss = api.load(FIXTURES / name).evaluate(TEXT).loss
        assert loss == pytest.approx(expected[Path(name).name]["text_loss"], abs=MEAN_LOSS_ROUNDING)


def test_a_made_up_context_is_looked_up_as_it_is_defined_and_not_slowly_in_silence(
    new_default, caplog
):
    model, text = random_model(recall="document", spec=new_default), prose(4)
    loss = model.evaluate(text=text).loss
    assert caplog.text.count("not compiled for this model's recall") == 1
    losses = plain_losses(model._network, [tokenizer().start_token, *tokenizer().encode(text)])
    assert loss == pytest.approx(losses.mean(), abs=MEAN_LOSS_ROUNDING)


def test_the_kernels_have_the_released_spec_and_the_default_one():
    assert is_compiled(FIRST_SPEC)
    assert is_compiled(DEFAULT_SPEC)


@pytest.mark.parametrize(
    "change",
    [
        {"contexts": (contexts.Ngram(11), *FIRST_SPEC.contexts[1:])},
        {"places": (11, *FIRST_SPEC.places[1:])},
        {"features": FIRST_SPEC.features[::-1]},
        *({name: 77} for name, x in vars(FIRST_SPEC).items() if type(x) is int and x != 8),
        *({name: True} for name, x in vars(FIRST_SPEC).items() if x is False),
        {"key_bytes": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_kernels_take_no_spec_that_differs_from_theirs(change):
    spec = dataclasses.replace(FIRST_SPEC, **change)
    assert not is_compiled(spec)
    assert RecallSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec


def test_fine_tuning_keeps_the_spec_of_its_origin_and_indexes_for_it(new_default, tmp_path):
    run = tmp_path / "run"
    fastweight_json("prepare", TEXT, "--out", run, "--tokenizer", OLD_RUN / "best/tokenizer.json")
    shutil.copytree(next(run.rglob("recall")), tmp_path / "index")
    result = fastweight("train", TEXT, "--out", run, "--init-from", OLD_RUN, "--steps", 2)
    assert "built for other contexts" in result.stderr
    assert "not compiled" not in result.stderr
    assert api.load(run, recall="corpus")._network.shape.recall_spec == FIRST_SPEC

    shutil.copytree(tmp_path / "index", next(run.rglob("recall")), dirs_exist_ok=True)
    assert "built for other contexts" in refusal("eval", run, TEXT)


def test_an_unknown_context_asks_for_a_later_release(new_default, tmp_path, monkeypatch):
    run = api.train(TEXT, tmp_path / "run", **SMALL).run
    fastweight_json("export", run, "--format", "hf", "--out", tmp_path / "hf")
    assert api.load(tmp_path / "hf")._network.shape.recall_spec == new_default
    monkeypatch.delitem(contexts.KINDS, Earlier.kind)
    for command in (("generate", run), ("generate", tmp_path / "hf"), ("train", "--out", run)):
        assert "context 'earlier'. Upgrade" in refusal(*command)


def test_an_unknown_feature_does_too():
    with pytest.raises(api.InputError, match=r"feature 'colour'\. Upgrade"):
        RecallSpec.from_json(FIRST_SPEC.to_json() | {"features": ["colour"]})


@pytest.mark.parametrize("name", ["run-v1/ttt", "run-v1/axiom", "run-v8/recall"])
def test_an_old_best_is_whole_at_each_step_of_an_update(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name / "best", tmp_path / "best")
    old, config = model_folder.load_model(folder), (folder / "config.json").read_bytes()
    shape = old.network.shape.to_json()
    assert upgrade_shape(json.loads(config)["arch"], shape) == shape
    model_folder.save_model(folder, old.network, old.tokenizer, {"window": old.window}, loss=1.0)
    for _ in ("whole", "cut short before the last file"):
        new = model_folder.load_model(folder)
        assert (new.network.shape, new.digest, new.val_loss) == (old.network.shape, old.digest, 1.0)
        (folder / "config.json").write_bytes(config)

    tensors, note = read_noted_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", tensors, json.dumps(json.loads(note) | {"step": 9}))
    assert "does not match its checksum" in refusal("generate", folder)
