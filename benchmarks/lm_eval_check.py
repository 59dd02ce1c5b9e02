"""lm-eval's rolling log-likelihood of an exported model, beside `fastweight eval` on the same text.

pip install "lm-eval[hf]"
python -m benchmarks.lm_eval_check MODEL FILE...
"""

import json
import math
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import fastweight
from fastweight._export.model_export import export_model


def measure(model: Path, files: list[Path]) -> dict:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    texts = [file.read_text(encoding="utf-8") for file in files]
    ours = fastweight.load(model, device="cpu").evaluate(text=texts)
    with tempfile.TemporaryDirectory() as scratch:
        export_model(model, "hf", Path(scratch) / "model")
        harness = HFLM(
            f"{scratch}/model",
            trust_remote_code=True,
            device="cpu",
            batch_size=2,
            # Past this length lm-eval starts afresh, where `eval` carries the state on.
            max_length=ours.tokens + 1,
            # lm-eval opens each text with the start token itself.
            add_bos_token=False,
        )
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
    print(json.dumps(measure(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]), indent=2))
