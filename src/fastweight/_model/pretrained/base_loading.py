"""From a base's files to a model of transformers, with no remote code and no pickle."""

import contextlib
import dataclasses
import importlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import safetensors.torch
import torch

from fastweight._errors import InputError
from fastweight._model.pretrained.base_files import BaseFiles, PretrainedShape
from fastweight._recall.spec import DEFAULT_SPEC

# At 8,192 tokens, attention would double the cost of a small model. Recall reaches further.
_LONGEST_CONTEXT = 2048
_RECALL_FLOOR = -20.0
_KERNEL_PROBE = "transformers.utils.import_utils.is_flash_attn_kernel_fallback_available"
_NAMES_OF_THE_CONTEXT = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def describe_base(files: BaseFiles) -> PretrainedShape:
    """The shape of a new network on this base, for which no weight is loaded."""
    config, tokenizer = _read_config(files), files.tokenizer()
    assert tokenizer.start_token is not None
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"The base {files.name} predicts {config.vocab_size:,} tokens, but its tokenizer has "
            f"{tokenizer.vocab_size:,}. Give another --base."
        )
    sizes: dict[str, int] = {}
    with _explaining_errors(files):
        for path in files.weights:
            with safetensors.safe_open(path, "pt") as tensors:
                names = tensors.keys()
                if twice := sizes.keys() & names:
                    raise InputError(
                        f"Several files of the base {files.name} hold {min(twice)}. Delete its "
                        "stale shards, or restore its model.safetensors.index.json."
                    )
                sizes |= {x: math.prod(tensors.get_slice(x).get_shape()) for x in names}
    own_limits = filter(None, (getattr(config, name, None) for name in _NAMES_OF_THE_CONTEXT))
    return PretrainedShape(
        vocab_size=tokenizer.vocab_size,
        d_model=getattr(config, "word_embed_proj_dim", config.hidden_size),
        layers=config.num_hidden_layers,
        start_token=tokenizer.start_token,
        base=files.name,
        base_revision=files.revision,
        base_sha256=files.sha256(),
        base_parameters=sum(sizes.values()),
        context=min([_LONGEST_CONTEXT, *own_limits]),
        recall="corpus",
        recall_spec=dataclasses.replace(DEFAULT_SPEC, floor=_RECALL_FLOOR),
    )


def load_causal_model(files: BaseFiles) -> Any:
    """In float32 on the CPU. It is handed the tensors, so transformers opens no file of weights."""
    config = _read_config(files)
    # Merely importing some models makes transformers download and run a kernel for attention.
    without_downloads = mock.patch(_KERNEL_PROBE, return_value=False, create=True)
    with _explaining_errors(files), _quietly(), without_downloads:
        model_class = _transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        weights: dict[str, torch.Tensor] = {}
        for path in files.weights:
            weights |= safetensors.torch.load_file(path)
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            # Left to itself, a configuration can name a kernel to download.
            attn_implementation="sdpa" if model_class._supports_sdpa else "eager",
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The base {files.name} lacks the weights {missing[0]}. Give a whole causal language "
            "model."
        )
    return model.eval().requires_grad_(False)


def _transformers() -> Any:
    return importlib.import_module("transformers")


def _read_config(files: BaseFiles) -> Any:
    transformers = _transformers()
    with _explaining_errors(files), _quietly():
        fields, _ = transformers.PreTrainedConfig.get_config_dict(files.folder)
        if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
            reason = f"is of the type {kind!r}, whose code is not in transformers"
            raise InputError(
                f"The base {files.name} {reason}. Remote code is never run, so give another "
                "--base. A model of fastweight goes with --init-from."
            )
        config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal or config.is_encoder_decoder or config.get_text_config() is not config:
        raise InputError(
            f"The base {files.name} is a {kind} model, which is not a causal model of text alone. "
            "Give another --base."
        )
    if getattr(config, "quantization_config", None):
        raise InputError(f"The base {files.name} is quantised. Give the original model as --base.")
    return config


@contextlib.contextmanager
def _explaining_errors(files: BaseFiles) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The libraries raise many kinds.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot load the base {files.name}: {cause}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging = _transformers().logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
