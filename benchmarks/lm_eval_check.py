"""lm-eval's rolling log-likelihood of a model, beside `fastweight eval` on the same text.

pip install "lm-eval[hf,api]" && pip install --upgrade chardet  # lm-eval brings an older one
python -m benchmarks.lm_eval_check MODEL FILE...            # through the Hugging Face export
python -m benchmarks.lm_eval_check --serve MODEL FILE...    # through the server
"""

import argparse
import contextlib
import json
import math
import tempfile
from importlib.metadata import version
from pathlib import Path

import fastweight
from benchmarks.commands import command
from benchmarks.serving import serving


@contextlib.contextmanager
def through_export(model: Path, max_length: int):
    from lm_eval.models.huggingface import HFLM

    with tempfile.TemporaryDirectory() as scratch:
        command("export", model, "--format", "hf", "--out", Path(scratch, "model"))
        yield HFLM(
            f"{scratch}/model",
            trust_remote_code=True,
            device="cpu",
            batch_size=2,
            max_length=max_length,
            # lm-eval opens each text with the start token itself.
            add_bos_token=False,
        )


@contextlib.contextmanager
def through_server(model: Path, max_length: int):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    with serving(model) as (port, _):
        url = f"http://127.0.0.1:{port}/v1/completions"
        yield LocalCompletionsAPI(base_url=url, model=model.name, max_length=max_length)


def measure(model: Path, files: list[Path], is_served: bool) -> dict:
    from lm_eval.api.instance import Instance

    texts = [file.read_text(encoding="utf-8") for file in files]
    loaded = fastweight.load(model, device="cpu")
    if loaded.recall == "corpus" and not is_served:  # The export has no corpus.
        loaded = fastweight.load(model, device="cpu", recall="document")
    ours = loaded.evaluate(text=texts)
    # Past this length lm-eval starts afresh, where `eval` carries the state on.
    with (through_server if is_served else through_export)(model, ours.tokens + 3) as harness:
        requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
        nats = -sum(harness.loglikelihood_rolling(requests, disable_tqdm=True))
    size = sum(len(text.encode()) for text in texts)
    return {
        "lm_eval_version": version("lm-eval"),
        "documents": len(texts),
        "bytes": size,
        "lm_eval_bits_per_byte": nats / size / math.log(2),
        "eval_bits_per_byte": ours.bits_per_byte,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="store_true")
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    print(json.dumps(measure(options.model, options.files, options.serve), indent=2))
