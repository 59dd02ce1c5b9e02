"""Checkpoints that survive a kill, for any PyTorch loop. See docs/checkpoints.md."""

from fastweight._checkpoint.step_folder import Checkpoint
from fastweight._checkpoint.store import CheckpointStore

__all__ = ["Checkpoint", "CheckpointStore"]
