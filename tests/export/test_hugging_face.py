import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from fastweight._axiom.files import read_axiom
from fastweight._storage.model_folder import save_model
from support import axiom, models
from support.commands import fastweight_json, refusal
from support.tolerances import MEAN_LOSS_ROUNDING, TOKEN_ROUNDING
from support.warm import warm_python

OLDEST_TRANSFORMERS = Path(sys.prefix, "oldest-transformers")
TEXTS = ["the lamp was lit at dusk 漢字\n" * 9, "a ferry", ""]


HYBRID = {"mixer": "attention,delta", "heads": 2, "attention_window": 9}


@pytest.fixture(
    scope="module",
    params=[{}, HYBRID | {"recall": "document"}, {"mixer": "ttt-linear,ttt-mlp"}],
    ids=["delta", "recall", "mini-batch"],
)
def ours(request):
    return models.random_model(**request.param)._network


@pytest.fixture(scope="module")
def folder(ours, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("hf")
    source = scratch / "model"
    save_model(source, ours, models.tokenizer(), {"window": 32})
    result = fastweight_json("export", source, "--format", "hf", "--out", scratch / "out")
    assert "model.safetensors" in result["files"]
    with pytest.MonkeyPatch.context() as patch:
        # transformers copies a folder's code to here before it imports it.
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(scratch / "code"))
        patch.syspath_prepend(scratch / "code")
        # An earlier test may have imported that package from another folder.
        for name in [each for each in sys.modules if each.startswith("transformers_modules")]:
            patch.delitem(sys.modules, name)
        yield scratch / "out"


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, **options
    )


@pytest.fixture(scope="module")
def model(folder):
    return load(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def our_ids(text):
    return [models.tokenizer().start_token, *models.tokenizer().encode(text)]


our_logits = models.plain_logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=TOKEN_ROUNDING)


@pytest.mark.parametrize("text", [*TEXTS, "a <|endoftext|> b", " it 's  , \r\n\t👩‍🔬"])
def test_tokenizer_adds_the_start_token_and_nothing_else(tokenizer, model, text):
    ids = tokenizer(text).input_ids
    assert ids == our_ids(text)
    assert ids[0] == tokenizer.bos_token_id == model.config.bos_token_id
    assert tokenizer.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_and_loss_match_ours_under_padding(model, tokenizer, ours, side):
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    output = model(**batch, labels=batch.input_ids)
    for text, logits, mask in zip(TEXTS, output.logits, batch.attention_mask, strict=True):
        assert_close(logits[mask.bool()], our_logits(ours, our_ids(text)))
    losses = [loss for text in TEXTS[:2] for loss in models.plain_losses(ours, our_ids(text))]
    assert output.loss.item() == pytest.approx(sum(losses) / len(losses), abs=MEAN_LOSS_ROUNDING)


@pytest.mark.parametrize("cuts", [[], [1], [7, 8, 20]])
def test_masked_tokens_have_no_effect_wherever_they_are(model, ours, cuts):
    torch.manual_seed(0)
    ids, mask = torch.randint(1, 300, (4, 40)), torch.rand(4, 40) < 0.6
    mask[0, :10] = False
    ids[1, 15], mask[1, 15] = ours.shape.start_token, True
    ids[2, 15], mask[2, 15] = ours.shape.start_token, False
    cache, parts = None, []
    for start, stop in zip([0, *cuts], [*cuts, 40], strict=True):
        output = model(ids[:, start:stop], attention_mask=mask[:, :stop].long(), cache=cache)
        cache = output.cache
        parts.append(output.logits)
    for row, real, logits in zip(ids, mask, torch.cat(parts, 1), strict=True):
        assert_close(logits[real], our_logits(ours, row[real].tolist()))


def generate(model, batch, **options):
    torch.manual_seed(0)
    return model.generate(**batch, min_new_tokens=12, max_new_tokens=12, **options)[:, -12:]


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}], ids=str)
def test_cached_and_uncached_generation_agree(model, tokenizer, options):
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    options = {"no_repeat_ngram_size": 1, **options}  # Or a random model only repeats itself.
    cached = generate(model, batch, **options)
    assert torch.equal(cached, generate(model, batch, use_cache=False, **options))


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_step_of_padded_generation_has_our_logits(model, tokenizer, ours, side):
    batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    output = model.generate(
        **batch,
        min_new_tokens=8,
        max_new_tokens=8,
        return_dict_in_generate=True,
        output_logits=True,
    )
    rows = zip(TEXTS, output.sequences[:, -8:].tolist(), torch.stack(output.logits, 1), strict=True)
    for text, new, logits in rows:
        assert_close(logits, our_logits(ours, our_ids(text) + new[:-1], len(our_ids(text)))[-8:])


def test_generation_goes_on_from_a_cache(model, ours):
    ids = torch.tensor([our_ids(TEXTS[0])])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=model(ids[:, :-3]).cache,
        max_new_tokens=1,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert_close(output.logits[0][0], our_logits(ours, our_ids(TEXTS[0]))[-1])


def test_pipeline_continues_text_as_we_do(folder, tmp_path):
    trained, prompt = models.trained_model(), "the lamp was lit"
    source = models.save(trained, tmp_path / "model")
    fastweight_json("export", source, "--format", "hf", "--out", tmp_path / "trained")
    pipe = transformers.pipeline("text-generation", tmp_path / "trained", trust_remote_code=True)
    text = pipe(prompt, max_new_tokens=2, do_sample=False)[0]["generated_text"]
    assert text == prompt + " at dusk"
    assert pipe.preprocess(prompt)["input_ids"].tolist() == [our_ids(prompt)]
    assert trained.generate(prompt, temperature=0).startswith(" at dusk")


def test_what_cannot_be_honoured_is_refused(model):
    ids = torch.tensor([our_ids(TEXTS[0])])
    with pytest.raises(ValueError, match="past_key_values"):
        model(ids, past_key_values=model(ids).cache)
    with pytest.raises(RuntimeError, match=r"[Aa]ssisted decoding"):
        model.generate(ids, max_new_tokens=5, prompt_lookup_num_tokens=3)


def test_every_parameter_can_be_fine_tuned_in_bfloat16(folder):
    model, ids = load(folder, dtype=torch.bfloat16).train(), torch.tensor([our_ids(TEXTS[0])])
    model(ids, labels=ids).loss.backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in model.parameters())


WITHOUT_FASTWEIGHT = """
import json, sys
sys.modules["fastweight"] = None  # Makes any import of it fail.
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
print(json.dumps(model(**tokenizer(sys.argv[2], return_tensors="pt")).logits[0].tolist()))
"""


def test_a_saved_copy_loads_without_fastweight(model, tokenizer, ours, tmp_path):
    model.save_pretrained(tmp_path / "copy")
    tokenizer.save_pretrained(tmp_path / "copy")
    text, home = "the tide <|endoftext|> went out", tmp_path / "home"
    variables = {"HF_HOME": str(home), "HF_MODULES_CACHE": str(home), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [warm_python(), "-c", WITHOUT_FASTWEIGHT, tmp_path / "copy", text],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert_close(torch.tensor(json.loads(done.stdout)), our_logits(ours, our_ids(text)))


def under_the_oldest_transformers(*arguments):
    environment = os.environ | {
        "PYTHONPATH": str(OLDEST_TRANSFORMERS),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [warm_python(), *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.skipif(not OLDEST_TRANSFORMERS.is_dir(), reason="`make setup` installs it")
def test_the_oldest_transformers_does_all_this_too():
    version = under_the_oldest_transformers("-c", "import transformers as t; print(t.__version__)")
    assert version.stdout.startswith("5.17.")
    chosen = "recall and not (oldest or saved_copy or export_ or each_format)"
    done = under_the_oldest_transformers(
        "-m", "pytest", __file__, "-k", chosen, "-p", "no:cacheprovider"
    )
    assert done.returncode == 0, done.stdout


def test_an_older_transformers_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.16.2")
    with pytest.raises(ImportError, match=r"transformers 5\.17 or later, and this is 5\.16\.2"):
        runpy.run_module("fastweight._model.modeling_fastweight")


def test_export_never_touches_what_is_there(folder, tmp_path):
    source, notes = folder.parent / "model", tmp_path / "notes.txt"
    notes.write_text("mine")
    for out in (tmp_path, notes):
        assert "new or empty folder" in refusal("export", source, "--format", "hf", "--out", out)
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "mine"


def test_export_refuses_a_place_where_no_folder_can_be_swapped_in(folder, tmp_path, monkeypatch):
    command = ("export", folder.parent / "model", "--format", "hf", "--out")
    monkeypatch.chdir(tmp_path)
    assert "current folder" in refusal(*command, ".")
    (tmp_path / "file").touch()
    assert "not a folder" in refusal(*command, "file/out")


def test_each_format_takes_only_its_own_architecture(folder, tmp_path):
    network = axiom.random_network(vocab_size=models.tokenizer().vocab_size)
    source, out = tmp_path / "model", tmp_path / "out"
    save_model(source, network, models.tokenizer(), {"window": 32}, loss=1.25)
    assert "--format axiom" in refusal("export", source, "--format", "hf", "--out", out)
    ttt = folder.parent / "model"
    assert "--format hf" in refusal("export", ttt, "--format", "axiom", "--out", out)
    assert not out.exists()

    fastweight_json("export", source, "--format", "axiom", "--out", out)
    moved = (out / "tokenizer.json").rename(tmp_path / "moved.json")
    again = ("--format", "axiom", "--out", tmp_path / "again", "--tokenizer", moved)
    result = fastweight_json("export", out / "model.bin", *again)
    assert result["files"] == ["model.bin", "model.meta.json", "tokenizer.json"]
    copy, _, sidecar = read_axiom(tmp_path / "again" / "model.bin")
    assert sidecar.val_ce == 1.25
    torch.testing.assert_close(copy.state_dict(), network.state_dict(), rtol=0, atol=0)
