"""Where things are in a run folder. All paths are relative to it, so that it can be moved."""

import dataclasses
import os
from pathlib import Path

from fastweight._files import RUN_FILE


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def run_file(self) -> Path:
        """Marks the folder as a run, and holds its settings."""
        return self.path / RUN_FILE

    @property
    def spare_run_file(self) -> Path:
        """A copy, since nothing else could make up for the loss of the run file."""
        return self.run_file.with_suffix(".spare.json")

    @property
    def is_run(self) -> bool:
        return self.run_file.is_file() or self.spare_run_file.is_file()

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def lease(self) -> Path:
        """Takes the lock's place where the file system has none."""
        return self.path / ".lease"

    @property
    def gitignore(self) -> Path:
        return self.path / ".gitignore"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        """One line per step, and the same lines however often the run was interrupted."""
        return self.path / "metrics.jsonl"

    @property
    def events(self) -> Path:
        """What depends on the clock: starts, speed and stops."""
        return self.path / "events.jsonl"


def find_run(model: str | os.PathLike[str]) -> RunFolder | None:
    """The run that MODEL is, or is the best model of."""
    path = Path(model).resolve()
    run = RunFolder(path.parent if RunFolder(path.parent).best == path else path)
    return run if run.is_run else None
