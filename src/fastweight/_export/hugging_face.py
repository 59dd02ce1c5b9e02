"""Writes a folder that transformers loads without fastweight. Writing needs no transformers."""

import re
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from tokenizers.processors import TemplateProcessing

from fastweight._files import require_empty, staged_folder
from fastweight._model.architectures import architecture_of
from fastweight._storage.hugging_face_folder import MODEL_TYPE, VERSION, write_checksum
from fastweight._storage.model_folder import StoredModel
from fastweight._storage.tensor_files import write_tensors
from fastweight._versioned_files import encode_json

_OUR_IMPORT = re.compile(r"(?<=from )fastweight\S*(?= import)")


def export_hugging_face(model: StoredModel, folder: Path) -> None:
    """Write all the files at once, into a new or empty folder."""
    shape = model.network.shape
    wrapper = architecture_of(shape).transformers_module(shape)
    require_empty(folder)
    weights = {f"network.{name}": each for name, each in model.network.stored_tensors().items()}
    if model.corpus is not None:
        ids = np.roll(model.corpus.ngrams.successors, 1)
        weights["corpus"] = torch.from_numpy(ids.astype(np.int32))
    files = _code_files(wrapper) | _config_files(model, wrapper) | _tokenizer_files(model)
    with staged_folder(folder.resolve(), is_private=model.corpus is not None) as staged:
        write_tensors(staged / "model.safetensors", weights)
        write_checksum(staged, shape.to_json(), weights, model.tokenizer)
        for name, content in files.items():
            (staged / name).write_bytes(content)


def _code_files(wrapper: str) -> dict[str, bytes]:
    """The module `wrapper` and all of ours that it needs, importing each other side by side."""
    files, wanted = {}, [wrapper]
    while wanted:
        stem, source = _exported_as(wanted.pop())
        if f"{stem}.py" not in files:
            code = resources.files("fastweight").joinpath(source).read_text(encoding="utf-8")
            wanted += _OUR_IMPORT.findall(code)
            code = _OUR_IMPORT.sub(lambda module: f".{_exported_as(module[0])[0]}", code)
            files[f"{stem}.py"] = code.encode()
    return files


def _exported_as(module: str) -> tuple[str, str]:
    """A module's name in the export, and its source. An operation goes in its portable form."""
    _, *parts = module.split(".")
    portable = f"{'/'.join(parts[:2])}/portable.py"
    if resources.files("fastweight").joinpath(portable).is_file():
        return parts[1], portable
    return parts[-1], f"{'/'.join(parts)}.py"


def _config_files(model: StoredModel, wrapper: str) -> dict[str, bytes]:
    shape, stem = model.network.shape, _exported_as(wrapper)[0]
    token_ids = {f"{role}_token_id": shape.start_token for role in ("bos", "eos", "pad")}
    config: dict[str, Any] = {
        "model_type": MODEL_TYPE,
        "format_version": VERSION,
        "architectures": ["FastweightForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{stem}.FastweightConfig",
            "AutoModelForCausalLM": f"{stem}.FastweightForCausalLM",
        },
        "shape": shape.to_json(),
        "corpus_tokens": 0 if model.corpus is None else model.corpus.ngrams.stop,
        "dtype": "float32",
        # The model reads only `shape`. Other tools look for these names.
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.d_model,
        "num_hidden_layers": shape.layers,
    }
    return {
        "config.json": encode_json(config | token_ids),
        "generation_config.json": encode_json(token_ids),
    }


def _tokenizer_files(model: StoredModel) -> dict[str, bytes]:
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.to_json())
    start_id = model.network.shape.start_token
    start = backend.id_to_token(start_id)
    backend.post_processor = TemplateProcessing(
        single=[start, "$A"], pair=[start, "$A", "$B"], special_tokens=[(start, start_id)]
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{role}_token": start for role in ("bos", "eos", "pad")},
        "split_special_tokens": True,  # A special token's name in the text is only text.
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
    }
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": encode_json(config),
    }
