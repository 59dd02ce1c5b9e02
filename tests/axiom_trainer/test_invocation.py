"""`fastweight train-semantic`: its recipe, its settings and what it refuses."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from fastweight._axiom.network import AxiomNetwork
from fastweight._axiom.semantic.corpus import DisjointWindows, Tokens
from fastweight._axiom.semantic.environment import VARIABLES, read_environment
from fastweight._axiom.semantic.invocation import choose_rung, ladder_bytes
from fastweight._axiom.shape import AxiomShape
from fastweight._errors import InputError
from support.axiom import GOLDEN
from support.corpora import prose, write_files
from support.semantic import Project, one_thread  # noqa: F401
from support.tolerances import MEAN_LOSS_ROUNDING


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


class Original:
    """Axiom's recipe in plain PyTorch, on the token-by-token form of the model."""

    def __init__(self, project, last_token_only=False):
        tokenizer = tokenizers.Tokenizer.from_file(str(GOLDEN / "tokenizer.json"))
        texts = [(project.corpus / name).read_bytes().decode() for name in ("a.txt", "b.txt")]
        ids = torch.tensor([id for text in texts for id in tokenizer.encode(text).ids])
        self.train, self.val = (
            [window for window in part.split(16) if len(window) > 1]
            for part in ids.tensor_split([int(0.95 * len(ids))])
        )
        size = {"vocab_size": tokenizer.get_vocab_size(), "d_model": 8, "layers": 1}
        torch.manual_seed(0)
        self.network = AxiomNetwork(
            AxiomShape(**size, start_token=-1, gradient="token", inner_lr=0.1)
        )
        self.network.backend = "reference"
        self.optimizer = torch.optim.AdamW(self.network.parameters(), weight_decay=0.01)
        self.scored = slice(-1 if last_token_only else 0, None)
        self.step = 0

    def losses(self, window):
        logits = self.network(window[None, :-1])[0][0] @ self.network.head.T
        return F.cross_entropy(logits, window[1:], reduction="none")

    def advance(self, steps):
        for _ in range(steps):
            self.optimizer.param_groups[0]["lr"] = 0.01 * min(1, (self.step + 1) / 4)
            self.optimizer.zero_grad()
            self.losses(self.train[self.step % len(self.train)])[self.scored].mean().backward()
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
            self.optimizer.step()
            self.step += 1

    def moments(self):
        return {
            f"{name}.{key}": self.optimizer.state[parameter][slot]
            for name, parameter in self.network.named_parameters()
            for key, slot in (("m", "exp_avg"), ("v", "exp_avg_sq"))
        } | {"__step_t__": torch.tensor(self.step, dtype=torch.uint32)}

    def save(self, project):
        project.weights.parent.mkdir()
        save_file(self.network.state_dict(), project.weights)
        save_file(self.moments(), project.optim)
        sizes = {"d_model": 8, "n_layers": 1, "vocab_size": self.network.shape.vocab_size}
        rest = {"lr_inner": 0.1, "norm_eps": 1e-6, "val_ce": 0.5, "tokenizer": "gone.json"}
        project.sidecar.write_text(json.dumps(sizes | rest))

    def check(self, project, stdout):
        # AdamW divides by small moments, which magnifies rounding, but only to 8e-7 in these runs.
        close = {"atol": 1e-5, "rtol": 1e-3}
        torch.testing.assert_close(load_file(project.weights), self.network.state_dict(), **close)
        moments, expected = load_file(project.optim), self.moments()
        assert moments.pop("__step_t__").item() == expected.pop("__step_t__").item()
        torch.testing.assert_close(moments, expected, **close)
        loss = torch.cat([self.losses(window) for window in self.val]).mean().item()
        assert project.meta()["val_ce"] == pytest.approx(loss, abs=MEAN_LOSS_ROUNDING)
        assert stdout == f"{project.meta()['val_ce']:.4f}\n"


@pytest.mark.parametrize("last_token_only", [False, True])
def test_it_follows_the_original_recipe_into_a_second_epoch(project, last_token_only):
    write_files(project.corpus, {"a.txt": prose(1, 3).replace("\n", "\r\n"), "c.md": "unread"})
    original = Original(project, last_token_only)
    original.advance(steps := len(original.train) + 5)
    outcome = project.train(step_cap=steps, inner_lr=0.1, train_last_token_only=last_token_only)
    original.check(project, outcome.stdout)
    assert "c.md" in outcome.stderr


def test_a_special_token_spelled_in_the_corpus_is_that_token(project):
    write_files(project.corpus, {"a.txt": f"One.<eos>Two <pad>\n<eos>\n{prose(1, 3)}"})
    original = Original(project)
    assert 2 in original.train[0]
    original.advance(10)
    original.check(project, project.train(inner_lr=0.1).stdout)


def test_it_goes_on_from_the_originals_files_as_if_never_stopped(project):
    original = Original(project)
    original.advance(3)
    original.save(project)
    original.advance(10)
    original.check(project, project.train(dmodel=None, nlayers=None).stdout)


def test_defaults_are_the_originals(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(project.corpus, "checkpoints/corpus")
    unset = dict.fromkeys(project.variables)
    outcome = project.train(**unset | {"vram_budget_mb": 1, "step_cap": 2, "log_every": 2})
    assert "no tokenizer at" in outcome.stderr
    assert re.findall(r"(?m)^step (\d+) .* lr (.*)", outcome.stderr) == [("2", "6e-05")]
    meta = json.loads(Path("checkpoints/axiom_production_bpe.meta.json").read_bytes())
    assert (meta["d_model"], meta["n_layers"], meta["lr_inner"]) == (256, 4, 1e-3)
    assert not any(meta[key] for key in ("stabilize", "learned_gate", "last_token_only"))
    assert Path(meta["tokenizer"]) == Path("checkpoints/axiom_bpe.json")
    vocabulary = json.loads(Path(meta["tokenizer"]).read_bytes())["model"]["vocab"]
    assert [vocabulary[token] for token in ("<unk>", "<pad>", "<eos>")] == [0, 1, 2]


def test_the_size_ladder():
    assert round(ladder_bytes(640, 8, 8000, 128) / 2**20) == 318
    rungs = [choose_rung(8000, 128, mib << 20) for mib in (0, 150, 317, 2048)]
    assert rungs == [(256, 4), (384, 6), (512, 8), (640, 8)]


@given(st.integers(2, 200), st.integers(2, 300))
def test_windows_are_the_chunks_that_hold_a_prediction(tokens, length):
    ids = torch.arange(tokens)
    chunks = [chunk.tolist() for chunk in ids.split(length) if len(chunk) > 1]
    windows = DisjointWindows(Tokens(ids.numpy()), length)
    assert [windows.read(3, index).tolist() for index in range(len(windows))] == chunks
    assert [windows.target_count(i) + 1 for i in range(len(windows))] == list(map(len, chunks))


def test_each_epoch_is_evaluated_and_patience_ends_the_run(project):
    project.train(max_tokens=100, step_cap=None, epochs=2)
    assert [line["step"] for line in project.metrics() if "val_loss" in line] == [6, 12]
    before = project.files()
    outcome = project.train(max_tokens=100, step_cap=None, lr=1e-6, patience=2, warmup_steps=100)
    assert len(project.metrics()) == 12
    assert "AXIOM_PATIENCE" in outcome.stderr
    assert project.metrics()[-1]["val_loss"] < project.meta()["val_ce"]
    assert project.files() == before


def test_windows_may_be_longer_than_128(project):
    project.train(train_win=200, step_cap=1)
    assert project.metrics()[0]["tokens"] == 199


def test_the_sidecar_decides_what_is_unset(project):
    project.train(ttt_stabilize="TRUE", learned_gate=1, train_last_token_only="True", inner_lr=0.02)
    project.train(dmodel=None, nlayers=None, step_cap=40)
    keys = ("stabilize", "learned_gate", "last_token_only", "lr_inner", "d_model")
    assert project.updates() > 10
    assert [project.meta()[key] for key in keys] == [True, True, True, 0.02, 8]
    project.train(ttt_stabilize=0, train_last_token_only="false")
    assert [project.meta()[key] for key in keys] == [False, True, False, 0.02, 8]


def test_a_better_model_is_kept_whatever_its_sidecar_says(project):
    best = project.train().stdout
    project.sidecar.write_text(json.dumps(project.meta() | {"val_ce": 99.0}))
    before = project.files()
    assert project.train(lr=5).stdout == best
    assert project.files() == before


def test_non_finite_gradients_are_never_applied(project):
    project.train()
    before = project.files()
    outcome = project.invoke(inner_lr=1e38, step_cap=60)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "not finite" in outcome.stderr
    assert project.files() == before
    project.train()
    assert project.updates() == 20


@pytest.mark.parametrize("name", [name for name in VARIABLES if "BPE" not in name][1:])
@pytest.mark.parametrize("text", ["yes", "-1", "nan", "1,5"])
def test_a_malformed_variable_is_refused(name, text):
    with pytest.raises(InputError, match=f"{name} must be .*{text}"):
        read_environment({name: text})


def test_impossible_requests_are_refused(project):
    assert "AXIOM_BPE_CKPT" in project.refusal(bpe_ckpt=project.corpus)
    assert "AXIOM_BPE_CKPT" in project.refusal(bpe_ckpt=f"{project.weights.parent}/")
    assert "AXIOM_BPE_CKPT" in project.refusal(bpe_ckpt=project.corpus / ("x" * 300))
    assert "own three files" in project.refusal(bpe=project.sidecar)
    assert "AXIOM_CORPUS_OUT" in project.refusal(corpus_out="")
    assert "AXIOM_DMODEL" in project.refusal(dmodel=10**7)
    assert "too few" in project.refusal(max_tokens=20)
    assert not project.weights.parent.exists()
    with pytest.raises(InputError, match="without torchrun"):
        read_environment({"RANK": "0", "WORLD_SIZE": "2"})


def test_a_checkpoint_that_does_not_fit_or_load_is_left_alone(project):
    project.train()
    assert "AXIOM_DMODEL asks for 16" in project.refusal(dmodel=16)
    assert "AXIOM_NLAYERS asks for 2" in project.refusal(nlayers=2)
    assert "AXIOM_LEARNED_GATE" in project.refusal(learned_gate=1)
    for path in (project.weights, project.sidecar, project.optim):
        whole = path.read_bytes()
        path.write_bytes(whole[:-9])
        assert path.name in project.refusal()
        path.write_bytes(whole)


def test_a_new_model_leaves_another_models_sidecar_alone(project):
    project.train()
    assert "sidecar of model.bin" in project.refusal(bpe_ckpt=project.weights.with_suffix(".v2"))
    shutil.copy(project.weights, project.weights.with_suffix(".backup"))
    project.train()
    assert project.updates() == 20


def test_the_engines_constant_gate_is_not_ignored_in_silence(project):
    assert "AXIOM_FORGET_GATE is not applied" in project.train(forget_gate=0.9).stderr


def write_another_tokenizer(path):
    """Of the same size, so that only its content gives it away."""
    spec = json.loads((GOLDEN / "tokenizer.json").read_bytes())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(spec))


def test_a_checkpoint_is_never_trained_with_another_tokenizer(project, tmp_path):
    project.train()
    other = tmp_path / "other.json"
    assert "does not" in project.refusal(bpe=other)
    assert not other.exists()
    write_another_tokenizer(other)
    assert "is not the tokenizer" in project.refusal(bpe=other)
    shutil.rmtree(project.run)
    assert "is not the tokenizer" in project.refusal(bpe=other)


@pytest.mark.parametrize("has_working_state", [True, False])
def test_a_copy_keeps_its_tokenizer_when_the_named_one_is_replaced(
    project, tmp_path, has_working_state
):
    named = Path(shutil.copy(GOLDEN / "tokenizer.json", tmp_path))
    project.train(bpe=named)
    beside = Path(shutil.copy(named, project.weights.parent))
    write_another_tokenizer(named)
    if not has_working_state:
        shutil.rmtree(project.run)
        assert f"may be {named} or {beside}" in project.refusal(bpe=None)
    project.train(bpe=None if has_working_state else beside)
    assert Path(project.meta()["tokenizer"]) == beside


def test_a_broken_tokenizer_is_explained_by_variable_and_not_by_flag(project):
    message = project.refusal(bpe=project.corpus / "a.txt")
    assert "AXIOM_BPE" in message
    assert "--tokenizer" not in message


def test_a_tokenizer_that_the_engine_cannot_read_is_pointed_out(project, tmp_path):
    tokenizers.Tokenizer.from_file(str(GOLDEN / "tokenizer.json")).save(str(tmp_path / "new.json"))
    assert "cannot read the merges" in project.train(bpe=tmp_path / "new.json").stderr


def test_a_missing_corpus_or_an_unreadable_file_is_an_error(project, tmp_path):
    assert "nowhere" in project.refusal(corpus_out=tmp_path / "nowhere")
    assert "no *.txt" in project.refusal(corpus_out=tmp_path)
    for content in (bytes(range(9)) * 50, prose(3).encode("utf-16")[:-1]):
        write_files(project.corpus, {"c.txt": content})
        assert "c.txt" in project.refusal()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_in_another_encoding_is_read_and_not_dropped(project, tmp_path, encoding):
    other = Project(tmp_path / "other")
    write_files(other.corpus, {"a.txt": prose(1, 6).encode(encoding)})
    assert "a.txt is not UTF-8" in other.train().stderr
    project.train()
    assert other.files() == project.files()
