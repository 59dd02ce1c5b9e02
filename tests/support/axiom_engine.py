"""Asks the real Axiom engine for a loss, over standard input and in a scratch folder."""

import json
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

ENGINE = Path(sysconfig.get_path("scripts")) / "axiom"

needs_engine = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="the Axiom engine is a test dependency on Linux x86-64 only",
)


def run_engine(arguments, variables=None, stdin=""):
    """The engine sees none of our environment, and whatever it writes is thrown away."""
    with tempfile.TemporaryDirectory() as scratch:
        result = subprocess.run(
            [ENGINE, *arguments],
            input=stdin,
            env={"HOME": scratch, **(variables or {})},
            cwd=scratch,
            capture_output=True,
            encoding="utf-8",
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    return result


def engine_scores(checkpoint, tokenizer, texts):
    """For each text, the mean loss over its first 512 tokens, and how many tokens that was."""
    requests = [
        {
            "jsonrpc": "2.0",
            "id": index,
            "method": "tools/call",
            "params": {"name": "axiom_evaluate_drift", "arguments": {"code_content": text}},
        }
        for index, text in enumerate(texts)
    ]
    variables = {
        "AXIOM_PRODUCTION_BPE": "1",
        "AXIOM_TOKENIZER": str(Path(tokenizer).resolve()),
        "AXIOM_BPE_CKPT": str(Path(checkpoint).resolve()),
    }
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = run_engine(["--mode", "mcp"], variables, lines)
    # Without these lines the engine has fallen back to an untrained model, and still exits with 0.
    assert "PRODUCTION MODEL = BPE" in result.stderr, result.stderr
    assert "Loaded checkpoint" in result.stderr, result.stderr
    scores = re.findall(r"cross_entropy_loss=(\S+).*?tokens_scored=(\d+)", result.stdout)
    assert len(scores) == len(texts), result.stdout
    return [(float(loss), int(count)) for loss, count in scores]


def engine_loss(checkpoint, tokenizer, text):
    return engine_scores(checkpoint, tokenizer, [text])[0][0]
