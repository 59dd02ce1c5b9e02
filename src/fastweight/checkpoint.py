"""Checkpoints that survive a kill, for any PyTorch loop. See docs/checkpoints.md."""

from fastweight._storage.checkpoint_folder import Checkpoint
from fastweight._storage.checkpoint_store import CheckpointStore

__all__ = ["Checkpoint", "CheckpointStore"]
