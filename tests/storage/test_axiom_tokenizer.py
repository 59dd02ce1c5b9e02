import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from fastweight._axiom.files import write_axiom
from fastweight._axiom.tokenizer import engine_tokenizer
from fastweight._errors import InputError
from support.axiom import GOLDEN, mean_loss, random_network
from support.axiom_engine import engine_loss, needs_engine
from support.tolerances import ENGINE_ROUNDING

TEXT = "Café № 7: the lamp was lit,\n\tand then 19 boats came in the rain."


def byte_level():
    return Tokenizer.from_file(str(GOLDEN / "tokenizer.json"))


def metaspace(scheme):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=50, show_progress=False))
    return tokenizer


@needs_engine
@pytest.mark.parametrize("scheme", [None, "always", "first", "never"])
def test_the_engine_sees_the_ids_that_training_saw(tmp_path, scheme):
    tokenizer = metaspace(scheme) if scheme else byte_level()
    ids = tokenizer.encode(TEXT).ids
    tokenizer.post_processor = TemplateProcessing(single="x $A", special_tokens=[("x", 2)])
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=99)
    tokenizer.model.dropout = 0.9
    path, network = tmp_path / "t.json", random_network(vocab_size=tokenizer.get_vocab_size())
    path.write_bytes(engine_tokenizer(tokenizer.to_str()))
    write_axiom(tmp_path / "m.bin", network, path, 1.0)
    assert Tokenizer.from_file(str(path)).encode(TEXT).ids == ids
    loss = engine_loss(tmp_path / "m.bin", path, TEXT)
    assert loss == pytest.approx(mean_loss(network, ids).item(), abs=ENGINE_ROUNDING)


@needs_engine
def test_the_engine_cannot_read_a_tokenizer_saved_the_usual_way(tmp_path):
    byte_level().save(str(tmp_path / "t.json"))
    with pytest.raises(AssertionError, match="tokenizer"):
        engine_loss(GOLDEN / "plain.bin", tmp_path / "t.json", TEXT)


@pytest.mark.parametrize(
    ("stage", "part", "message"),
    [
        ("model", models.BPE({"a": 0}, [], ignore_merges=True), "ignore_merges"),
        ("model", models.BPE({"a": 0, " ": 1, "a ": 2}, [("a", " ")]), "merge of 'a' and ' '"),
        (
            "model",
            models.BPE({"#version": 0, "s": 1, "#versions": 2}, [("#version", "s")]),
            "#version",
        ),
        ("normalizer", normalizers.Sequence([normalizers.ByteLevel()]), "ByteLevel normalizer"),
        ("pre_tokenizer", pre_tokenizers.Metaspace(split=False), "does not split"),
    ],
)
def test_what_the_engine_cannot_follow_is_refused(stage, part, message):
    tokenizer = byte_level()
    setattr(tokenizer, stage, part)
    with pytest.raises(InputError, match=message):
        engine_tokenizer(tokenizer.to_str())
