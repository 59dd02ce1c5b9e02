"""Checkpoints that survive a kill, for any PyTorch loop."""

from fastweight._moved import publish
from fastweight._storage.checkpoint_store import Checkpoint, CheckpointStore

__all__ = ["Checkpoint", "CheckpointStore"]
publish(__name__, map(globals().get, __all__))
