"""`fastweight train-semantic`."""

import dataclasses
import os
import signal

from fastweight._axiom.semantic.environment import read_environment
from fastweight._cli.terminal import even_without_a_terminal, say, show_result, terminal_progress
from fastweight._startup import command_started, quick_imports


def train_semantic(*, keep_secrets: bool = False) -> int:
    """Stand in for Axiom's trainer, set by AXIOM_* variables.

    Trains the checkpoint AXIOM_BPE_CKPT on the *.txt files in AXIOM_CORPUS_OUT with the tokenizer
    AXIOM_BPE, and prints the best validation loss. Run it again to resume, or to train further.

    Size: AXIOM_DMODEL, AXIOM_NLAYERS, AXIOM_VRAM_BUDGET_MB.

    Length: AXIOM_EPOCHS (8), AXIOM_STEP_CAP (4000), AXIOM_PATIENCE (3), AXIOM_MAX_TOKENS (2000000).

    Recipe: AXIOM_LR (3e-3), AXIOM_INNER_LR (1e-3), AXIOM_TRAIN_WIN (128), AXIOM_GRAD_CLIP (1.0),
    AXIOM_WARMUP_STEPS (100), AXIOM_LOG_EVERY (0).

    Switches: AXIOM_TTT_STABILIZE, AXIOM_LEARNED_GATE, AXIOM_TRAIN_LAST_TOKEN_ONLY.

    Args:
        keep_secrets: Leave keys, tokens and passwords in the text.
    """
    environment = dataclasses.replace(read_environment(os.environ), keep_secrets=keep_secrets)
    with quick_imports():
        from fastweight._axiom.semantic.invocation import invoke

    reason, best_loss = invoke(environment, terminal_progress(), command_started())
    if reason.startswith("SIG"):
        say(f"Saved on {reason}. Run the same command again to go on.")
        return 128 + signal.Signals[reason]
    with even_without_a_terminal():
        show_result(f"{best_loss:.4f}")
    return 0
