"""Tiny random Hugging Face models to train on, and a download cache that holds one."""

import shutil

import torch
import transformers

from fastweight._tokens.tokenizer import train_tokenizer
from support.models import prose

CONTEXT = 48
NAME, REVISION = "example/tiny-base", "0123456789" * 4
LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


def make_base(folder, model_type="llama", seed=0, **fields):
    """Its head has a few rows more than its tokenizer has tokens, as many real ones do."""
    tokenizer = train_tokenizer([prose(200)], 300)
    usual = {
        "vocab_size": tokenizer.vocab_size + 4,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.3,
        "bos_token_id": tokenizer.start_token,
        "eos_token_id": tokenizer.start_token,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **(usual | LLAMA | fields))
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tokenizer.save(folder / "tokenizer.json")
    return folder


def put_in_download_cache(base, cache, patch):
    """Then `NAME` is found without the network."""
    repository = cache / f"models--{NAME.replace('/', '--')}"
    snapshot = shutil.copytree(base, repository / "snapshots" / REVISION)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(REVISION)
    patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return snapshot
