"""The three files of an Axiom checkpoint, and the run folder beside them that keeps them in step.

No system replaces three files at a stroke. So the new ones are first written whole into the run
folder, their checksums are recorded, and they are then renamed into place. The next invocation
completes the renames that a kill cut short.
"""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastweight._axiom.files import optimizer_path, sidecar_path
from fastweight._errors import FastweightError, InputError
from fastweight._files import explain_write_errors, file_sha256, rename, sync_folder
from fastweight._plan.run_file import claim
from fastweight._progress import log
from fastweight._storage.checkpoint_store import Checkpoint, CheckpointStore
from fastweight._storage.run_folder import RunFolder
from fastweight._storage.tensor_files import LazyTensors
from fastweight._versioned_files import read_versioned, write_versioned

FORMAT, VERSION = "fastweight-train-semantic", 2

Checksums = dict[str, str | None]
"""Of each of the three files. None stands for a file that is absent."""


@dataclasses.dataclass(frozen=True)
class InvocationRecord:
    """What the three files do not say. It holds only as long as they are those of `files`."""

    files: Checksums
    replacing: Checksums | None = None
    """The files before, until all the new ones are in place."""
    loss: float | None = None
    """Of the model in the files, on the validation text of `corpus`."""
    tokenizer: str | None = None
    corpus: str | None = None
    next_window: int = 0
    unfinished: dict[str, Any] | None = None
    """The shape of the model in training, from an invocation's start until its end."""


def _three_files(weights: Path) -> dict[str, Path]:
    return {"weights": weights, "sidecar": sidecar_path(weights), "optim": optimizer_path(weights)}


def _checksums(weights: Path) -> Checksums:
    try:
        return {
            role: file_sha256(path) if os.path.lexists(path) else None
            for role, path in _three_files(weights).items()
        }
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename}: {error.strerror}. Fix that, or set AXIOM_BPE_CKPT to "
            "another path."
        ) from error


def _holds_weights(path: Path) -> bool:
    try:
        return path.is_file() and "lm_head.weight" in LazyTensors([path])
    except InputError:
        return False


class Workspace:
    def __init__(self, weights: Path, run: RunFolder) -> None:
        self.weights, self.run = weights, run
        self._record_path = run.data / "invocation.json"
        self._incoming = run.data / "incoming" / "model.bin"
        found, stored = _checksums(weights), self._read()
        self.record = stored or InvocationRecord(found)
        if self._is_half_replaced(found):
            log.info("Completing the save of %s, which was cut short.", weights)
            self._move_in()
        elif self.record.files != found:
            log.warning(
                "The files of %s were replaced or deleted since the last invocation, so the "
                "state in %s no longer applies.",
                weights,
                run.path,
            )
            self.record = InvocationRecord(found)

    def check_for_clashes(self, tokenizer: Path) -> None:
        """Before a new model is begun, whose files must not replace what is still needed."""
        ours = _three_files(self.weights)
        if os.path.realpath(tokenizer) in map(os.path.realpath, ours.values()):
            raise InputError(
                f"The tokenizer {tokenizer} is one of the checkpoint's own three files. Give "
                "AXIOM_BPE or AXIOM_BPE_CKPT another path."
            )
        sidecar = ours["sidecar"]
        for other in sorted(self.weights.parent.iterdir()) if sidecar.exists() else ():
            if other.stem == self.weights.stem and _holds_weights(other):
                raise InputError(
                    f"A new {self.weights} would overwrite {sidecar.name}, which is also the "
                    f"sidecar of {other.name}. Rename those two, or give AXIOM_BPE_CKPT a name "
                    "that differs before its last dot."
                )

    def load_checkpoint(self) -> Checkpoint | None:
        try:
            return CheckpointStore(self.run.checkpoints).load_latest()
        except InputError as error:
            raise self._unusable(str(error)) from error

    def _unusable(self, fault: str) -> InputError:
        """Few keep a copy of the run folder, and little is lost with it."""
        return InputError(
            f"{fault} Deleting {self.run.path} also cures this, and leaves {self.weights} as it is."
        )

    def update(self, **changes: Any) -> None:
        self.record = dataclasses.replace(self.record, **changes)
        with explain_write_errors(self._record_path):
            self.run.data.mkdir(exist_ok=True)
        write_versioned(self._record_path, FORMAT, VERSION, dataclasses.asdict(self.record))

    def begin(self, shape: dict[str, Any], **changes: Any) -> None:
        self.finish(**changes)
        with explain_write_errors(self.run.path):
            self.run.metrics.unlink(missing_ok=True)
            self.run.events.unlink(missing_ok=True)
        self.update(unfinished=shape)

    def finish(self, **changes: Any) -> None:
        """The next invocation starts from the three files, and needs no working checkpoint."""
        self.update(unfinished=None, **changes)
        with explain_write_errors(self.run.checkpoints), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.run.checkpoints)

    def replace_files(self, write: Callable[[Path], None], **changes: Any) -> None:
        """`write` is given a path for the weights, and makes all three files."""
        write(self._incoming)
        sync_folder(self.run.data)
        if _checksums(self.weights) != self.record.files:
            raise FastweightError(
                f"Something else changed the files of {self.weights} during training, so they "
                "were left alone. Run this again to go on from them."
            )
        self.update(files=_checksums(self._incoming), replacing=self.record.files, **changes)
        self._move_in()

    def _move_in(self) -> None:
        sources, targets = _three_files(self._incoming), _three_files(self.weights)
        # The engine may look at any moment. It must find neither weights without a sidecar, nor
        # a sidecar that credits the old weights with the new loss.
        last = ("weights", "sidecar") if self.weights.exists() else ("sidecar", "weights")
        with explain_write_errors(self.weights):
            for role in ("optim", *last):
                if sources[role].exists():
                    rename(sources[role], targets[role])
            sync_folder(self.weights.parent)
        self.update(replacing=None)

    def _is_half_replaced(self, found: Checksums) -> bool:
        old, new = self.record.replacing, self.record.files
        if old is None:
            return False
        waiting = _checksums(self._incoming)
        return all(
            (found[role], waiting[role]) in ((new[role], None), (old[role], new[role]))
            for role in new
        )

    def _read(self) -> InvocationRecord | None:
        if not self._record_path.exists():
            return None
        try:
            content = read_versioned(self._record_path, FORMAT, VERSION, checksum_since=2)
            return InvocationRecord(
                **{each.name: content[each.name] for each in dataclasses.fields(InvocationRecord)}
            )
        except InputError as error:
            raise self._unusable(str(error)) from error
        except KeyError as error:
            raise self._unusable(f"{self._record_path} lacks {error}.") from error


@contextlib.contextmanager
def open_workspace(weights: Path) -> Iterator[Workspace]:
    """Have the checkpoint to oneself."""
    run = RunFolder(weights.with_name(f"{weights.name}.run"))
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(claim(run))
        except InputError as error:
            raise InputError(str(error).replace("--out", "AXIOM_BPE_CKPT")) from error
        except OSError as error:
            raise InputError(
                f"Cannot use {weights}: {error.strerror}. Give another AXIOM_BPE_CKPT."
            ) from error
        yield Workspace(weights, run)
