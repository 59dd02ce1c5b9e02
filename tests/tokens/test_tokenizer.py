import itertools
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, pre_tokenizers

from fastweight._errors import InputError
from fastweight._tokens.segments import SEGMENT_CHARS
from fastweight._tokens.tokenizer import Tokenizer, train_tokenizer
from support.corpora import prose

TRAINING_TEXT = [prose(0, 200), "it's  we'll\n\n    x.\n" * 50, "a" * 500]
PARTS = [" ", "  ", "\n", "\r\n", "\0", "'s", "'", "the", ".", "漢，", "👩‍🔬", "<|endoftext|>"]  # noqa: RUF001
texts = st.lists(st.sampled_from(PARTS) | st.text(max_size=5), max_size=30).map("".join)


@pytest.fixture(scope="module")
def trained():
    return train_tokenizer(TRAINING_TEXT, 400)


@pytest.fixture(scope="module")
def merging_across_words():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TRAINING_TEXT, trainer)
    return Tokenizer(backend)


def streamed(tokenizer, text, cuts):
    edges = [0, *sorted(cuts), len(text)]
    pieces = [text[start:stop] for start, stop in itertools.pairwise(edges)]
    return [id for ids in tokenizer.encode_stream(pieces) for id in ids]


@given(texts)
def test_text_survives_and_matches_the_library(trained, text):
    ids = trained.encode(text)
    library = tokenizers.Tokenizer.from_str(trained.to_json())
    library.encode_special_tokens = True
    assert ids == library.encode(text).ids
    assert trained.start_token not in ids
    assert trained.decode(ids) == text
    assert trained.byte_lengths[ids].sum() == len(text.encode())


@given(texts, st.lists(st.integers(0, 150)))
def test_pieces_do_not_change_the_ids(trained, merging_across_words, text, cuts):
    text = prose(1, 1) + text
    for tokenizer in (trained, merging_across_words):
        assert streamed(tokenizer, text, cuts) == tokenizer.encode(text)
        assert tokenizer.encode(text) == sum(tokenizer.encode_segments(tokenizer.split(text)), [])  # noqa: RUF017


@pytest.mark.parametrize("filler", ["a", " ", "漢"])
def test_a_run_without_boundaries_is_cut_at_fixed_places(trained, filler):
    text = "the start " + filler * (3 * SEGMENT_CHARS + 5) + " the end"
    assert max(map(len, trained.segments([text]))) <= SEGMENT_CHARS
    assert streamed(trained, text, range(7, len(text), 1001)) == trained.encode(text)
    assert trained.decode(trained.encode(text)) == text


def test_a_line_is_encoded_before_the_next_is_asked_for(trained):
    lines = iter(["the first line.\n", "the second\n"])
    assert trained.decode(next(trained.encode_stream(lines))) == "the first line."
    assert next(lines) == "the second\n"


def test_training_is_deterministic_and_saving_keeps_identity(trained, tmp_path):
    train_tokenizer(TRAINING_TEXT, 400).save(tmp_path / "tokenizer.json")
    loaded = Tokenizer.load(tmp_path)
    assert (loaded.digest, loaded.start_token) == (trained.digest, trained.start_token)
    assert train_tokenizer(TRAINING_TEXT, 300).digest != trained.digest


def test_spelling_and_batch_settings_of_the_file_do_not_matter(trained, tmp_path):
    library = tokenizers.Tokenizer.from_str(trained.to_json())
    library.enable_truncation(4)
    library.enable_padding(length=500)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    spec = json.loads(library.to_str())
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    (tmp_path / "old.json").write_text(json.dumps(spec))
    loaded = Tokenizer.load(tmp_path / "old.json")
    assert loaded.digest == trained.digest
    assert loaded.encode(prose(2)) == trained.encode(prose(2))


def test_start_token_is_found_or_added_unless_told_not_to(tmp_path):
    assert train_tokenizer(TRAINING_TEXT, 300, ("<unk>", "<pad>", "<eos>")).start_token == 2
    train_tokenizer(TRAINING_TEXT, 300, ()).save(tmp_path / "bare.json")
    untouched = Tokenizer.load(tmp_path / "bare.json", add_start_token=False)
    assert (untouched.vocab_size, untouched.start_token) == (300, None)
    extended = Tokenizer.load(tmp_path / "bare.json")
    assert (extended.vocab_size, extended.start_token) == (301, 300)
    assert extended.token_bytes(300) == b""


def test_bad_input_is_named(trained, tmp_path):
    (tmp_path / "other.json").write_text('{"name": "x"}')
    with pytest.raises(InputError, match="not a usable tokenizer"):
        Tokenizer.load(tmp_path / "other.json")
    with pytest.raises(InputError, match="Cannot read the tokenizer"):
        Tokenizer.load("missing/tokenizer.json")
    with pytest.raises(InputError, match="from 257"):
        train_tokenizer(TRAINING_TEXT, 256)
    with pytest.raises(InputError, match="not valid Unicode"):
        trained.encode("\ud800")


def test_a_hugging_face_name():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("openai-community/gpt2", "tokenizer.json", etag_timeout=3)
    except Exception as error:
        pytest.skip(f"Hugging Face is unreachable: {type(error).__name__}")
    gpt2 = Tokenizer.load("openai-community/gpt2")
    assert (gpt2.vocab_size, gpt2.start_token) == (50257, 50256)
    assert gpt2.encode("Hello world") == [15496, 995]
