import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from fastweight._axiom.files import (
    export_axiom,
    read_axiom,
    read_optimizer,
    write_axiom,
    write_optimizer,
)
from fastweight._errors import InputError
from fastweight._model.network import Role
from fastweight.optim import AdamW, Muon, optimizer_tensors, restore_optimizer
from support.axiom import GOLDEN, each_mode, mean_loss, random_network
from support.axiom_engine import engine_loss, needs_engine
from support.tolerances import ENGINE_ROUNDING

TOKENIZER = Tokenizer.from_file(str(GOLDEN / "tokenizer.json"))
TEXT = "The keeper lit the lamp, and wrote down the weather: 港, rain, then wind. " * 3
NEW_PARTS = ("fast_bias", "lr_scale", "learnable_token_idx", "w_lr", "surprise")


@pytest.fixture
def weights(tmp_path):
    for name in ("gate.bin", "gate.meta.json", "tokenizer.json"):
        shutil.copy(GOLDEN / name, tmp_path)
    return tmp_path / "gate.bin"


def edit_sidecar(weights, **changes):
    path = weights.with_suffix(".meta.json")
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def edit_tensors(path, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def is_new(name):
    return any(part in NEW_PARTS for part in name.split("."))


def train(network, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        mean_loss(network, TOKENIZER.encode(TEXT).ids).backward()
        optimizer.step()


@needs_engine
@each_mode
def test_the_engine_reports_our_loss_for_a_model_that_we_trained(tmp_path, stabilize, gate):
    network = random_network(stabilize=stabilize, learned_gate=gate)
    train(network, AdamW(network, lr=0.02), steps=20)
    export_axiom(network, TOKENIZER.to_str(), tmp_path, val_ce=1.0)
    ours = mean_loss(network, TOKENIZER.encode(TEXT).ids).item()
    theirs = engine_loss(tmp_path / "model.bin", tmp_path / "tokenizer.json", TEXT)
    assert ours < math.log(320) - 1
    assert theirs == pytest.approx(ours, abs=ENGINE_ROUNDING)


@pytest.mark.parametrize("name", ["engine_written", "stabilize_gate", "epsilons"])
def test_reading_then_writing_changes_nothing(tmp_path, name):
    network, _, sidecar = read_axiom(GOLDEN / f"{name}.bin")
    write_axiom(tmp_path / "new" / "a.v2.bin", network, sidecar.tokenizer, sidecar.val_ce)
    written = load_file(tmp_path / "new" / "a.v2.bin")
    torch.testing.assert_close(written, load_file(GOLDEN / f"{name}.bin"), rtol=0, atol=0)
    sidecars = tmp_path / "new" / "a.v2.meta.json", GOLDEN / f"{name}.meta.json"
    assert json.loads(sidecars[0].read_text()) == json.loads(sidecars[1].read_text())


def test_the_tokenizer_is_found_as_given_or_beside_the_weights(weights, tmp_path, monkeypatch):
    (tmp_path / "cwd" / "sub").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "cwd")
    for decoy in ("tokenizer.json", "sub/tokenizer.json"):
        shutil.copy(GOLDEN / "tokenizer.json", decoy)
    beside = tmp_path / "tokenizer.json"
    for given, found in (
        ("tokenizer.json", beside),
        ("sub/tokenizer.json", Path("sub/tokenizer.json")),
        ("C:\\gone\\tokenizer.json", beside),
    ):
        edit_sidecar(weights, tokenizer=given)
        assert read_axiom(weights)[1] == found
    edit_sidecar(weights, tokenizer="gone.json")
    assert read_axiom(weights, beside)[1] == beside


def test_another_projects_tokenizer_at_the_same_relative_path_is_not_taken(
    weights, tmp_path, monkeypatch, caplog
):
    decoy = Path(tmp_path.name, "tokenizer.json")
    (tmp_path / "other" / decoy.parent).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "other")
    decoy.write_text(TOKENIZER.to_str())
    edit_sidecar(weights, tokenizer=str(decoy))
    assert read_axiom(weights)[1] == tmp_path / "tokenizer.json"
    assert not caplog.text


def test_a_choice_between_different_tokenizers_is_pointed_out(weights, tmp_path, caplog):
    edit_sidecar(weights, tokenizer=str(GOLDEN / "tokenizer.json"))
    read_axiom(weights)
    assert not caplog.text
    shutil.copy(GOLDEN / "tokenizer_bytes.json", tmp_path / "tokenizer.json")
    assert read_axiom(weights)[1] == GOLDEN / "tokenizer.json"
    assert f"different one at {tmp_path / 'tokenizer.json'}" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layers": 1}, "n_layers = 1"),
        ({"d_model": 10**9}, "d_model = 1000000000"),
        ({"vocab_size": 321}, "vocab_size = 321"),
        ({"learned_gate": ...}, "learned_gate = False"),
        ({"d_model": 16.0}, "d_model must be a whole number"),
        ({"stabilize": 1}, "stabilize must be true or false"),
        ({"val_ce": None}, "val_ce must be a finite number"),
        ({"val_ce": math.inf}, "val_ce must be a finite number"),
        ({"lr_inner": -1}, "gate.meta.json, lr_inner must be 0 or more"),
        ({"lr_inner": ...}, "lacks lr_inner"),
        ({"schema_version": 2}, "Upgrade fastweight"),
        ({"tokenizer": "gone.json"}, "--tokenizer"),
        ({"tokenizer": ""}, "--tokenizer"),
        ({"tokenizer": str(GOLDEN / "tokenizer_bytes.json")}, "has 256 tokens"),
        ({"tokenizer": "gate.bin"}, "cannot be parsed"),
    ],
)
def test_a_bad_sidecar_is_refused(weights, changes, message):
    edit_sidecar(weights, **changes)
    with pytest.raises(InputError, match=message):
        read_axiom(weights)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ln_f.weight": torch.full((16,), math.nan)}, "NaN or infinity in ln_f.weight"),
        ({"ln_f.weight": torch.ones(16).half()}, "float16"),
        ({"native_block_0.w_lr.bias": torch.zeros(1)}, r"as \[1\], not \[\]"),
        ({"native_block_1.surprise.beta": None}, "lacks native_block_1.surprise.beta"),
        ({"native_block_0.mlp.weight": torch.zeros(1)}, "has no place"),
        ({"lm_head.weight": None}, "not hold the weights of an Axiom model"),
    ],
)
def test_bad_weights_are_refused(weights, changes, message):
    edit_tensors(weights, changes)
    with pytest.raises(InputError, match=message):
        read_axiom(weights)


@pytest.mark.parametrize("name", ["gate.bin", "gate.meta.json", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(weights, name):
    path = weights.with_name(name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        read_axiom(weights)
    path.unlink()
    with pytest.raises(InputError, match=name):
        read_axiom(weights)


def test_files_from_before_0_5_load_with_zeros_and_a_notice(weights, caplog):
    network, _, _ = read_axiom(weights)
    assert not caplog.text
    optimizer = AdamW(network)
    train(network, optimizer, 1)
    write_optimizer(weights, optimizer_tensors(optimizer))
    for path in (weights, weights.with_name("gate.bin.optim")):
        edit_tensors(path, dict.fromkeys(filter(is_new, load_file(path))))
    network, _, _ = read_axiom(weights)
    state = read_optimizer(weights, network)
    assert "before Axiom 0.5.0" in caplog.text
    for name, tensor in network.state_dict().items():
        assert tensor.any() == state[f"{name}.exp_avg"].any() == (not is_new(name))


def test_training_continues_exactly_from_the_optimizer_file(weights):
    network, tokenizer, _ = read_axiom(weights)
    assert read_optimizer(weights, network) is None
    optimizer = AdamW(network)
    train(network, optimizer, 3)
    write_axiom(weights, network, tokenizer, 2.5)
    write_optimizer(weights, optimizer_tensors(optimizer))

    stored = load_file(weights.with_name("gate.bin.optim"))
    step = stored.pop("__step_t__")
    assert (step.dtype, step.shape, step.item()) == (torch.uint32, (), 3)
    assert set(stored) == {f"{name}.{key}" for name in network.state_dict() for key in "mv"}
    assert stored["lm_head.weight.v"].equal(optimizer.state[network.head]["exp_avg_sq"])

    resumed, _, _ = read_axiom(weights)
    resumed_optimizer = AdamW(resumed)
    restore_optimizer(resumed_optimizer, read_optimizer(weights, resumed))
    train(network, optimizer, 2)
    train(resumed, resumed_optimizer, 2)
    torch.testing.assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"__step_t__": torch.tensor(3)}, "one U32"),
        ({"ln_f.weight.m": None}, "lacks ln_f.weight.m"),
        ({"ln_f.weight.v": torch.zeros(8)}, r"as \[8\], not \[16\]"),
    ],
)
def test_a_bad_optimizer_file_is_refused(weights, changes, message):
    network, _, _ = read_axiom(weights)
    write_optimizer(weights, optimizer_tensors(AdamW(network)))
    edit_tensors(weights.with_name("gate.bin.optim"), changes)
    with pytest.raises(InputError, match=f"{message}.*delete it"):
        read_optimizer(weights, network)


def test_what_cannot_be_stored_leaves_the_old_files_alone(weights):
    network, tokenizer, _ = read_axiom(weights)
    before = {path: path.read_bytes() for path in weights.parent.iterdir()}
    with pytest.raises(InputError, match="only hold AdamW"):
        write_optimizer(
            weights, optimizer_tensors(Muon(network, network.parameters_in(Role.MATRIX)))
        )
    with pytest.raises(InputError, match="val_ce"):
        write_axiom(weights, network, tokenizer, math.inf)
    with pytest.raises(InputError, match="already holds gate"):
        export_axiom(network, TOKENIZER.to_str(), weights.parent, 1.0)
    network.head.data[0, 0] = math.nan
    with pytest.raises(InputError, match=r"lm_head\.weight holds NaN"):
        write_axiom(weights, network, tokenizer, 1.0)
    assert {path: path.read_bytes() for path in weights.parent.iterdir()} == before


def test_an_export_is_three_files_that_can_be_moved(tmp_path):
    export_axiom(random_network(), TOKENIZER.to_str(), tmp_path / "out", 3.25)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert {p.name for p in moved.iterdir()} == {"model.bin", "model.meta.json", "tokenizer.json"}
    _, tokenizer, sidecar = read_axiom(moved / "model.bin")
    assert (tokenizer, sidecar.val_ce) == (moved / "tokenizer.json", 3.25)


def test_export_refuses_other_architectures_and_vocabularies(tmp_path):
    with pytest.raises(InputError, match="--arch axiom"):
        export_axiom(torch.nn.Linear(2, 2), TOKENIZER.to_str(), tmp_path / "out", 1.0)
    with pytest.raises(InputError, match="vocabulary of 384"):
        export_axiom(random_network(vocab_size=384), TOKENIZER.to_str(), tmp_path / "out", 1.0)
    assert not any(tmp_path.iterdir())
