"""safetensors files, written durably and read without staying mapped."""

import contextlib
import functools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from fastweight._errors import DamagedFileError, InputError
from fastweight._files import (
    PRIVATE_FILE,
    explain_write_errors,
    rename,
    staging_path,
    sync_file,
    sync_folder,
)

_CHECK_OR_RESTORE = "Check the path, or restore it from a copy."


class TensorStream(NamedTuple):
    """Tensors that come one at a time, since they would not fit in memory together."""

    like: Mapping[str, Tensor]
    """Only their shapes and types count. They are in the order of `in_file_order`."""
    values: Iterator[Tensor]


def in_file_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Wide types come first, so that every tensor in a file is aligned."""
    return dict(sorted(tensors.items(), key=lambda pair: (-pair[1].element_size(), pair[0])))


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor] | TensorStream,
    note: str = "",
    *,
    is_private: bool = False,
) -> None:
    """Create or replace a file atomically. The same tensors always give the same bytes."""
    if isinstance(tensors, TensorStream):
        write = functools.partial(_write_stream, tensors)
    else:
        write = functools.partial(save_file, _packed(tensors))
    # safetensors writes through a randomly named file. In a folder of ours, one that a kill
    # leaves behind is removed by the next write.
    scratch = staging_path(path)
    staged = scratch / path.name
    with explain_write_errors(path):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            # Its files are private to their owner. An empty one shows what the umask asks for.
            staged.touch(PRIVATE_FILE if is_private else 0o666)
            mode = staged.stat().st_mode
            # One metadata key only: several are written in a random order.
            write(staged, metadata={"note": note} if note else {"format": "pt"})
            with contextlib.suppress(PermissionError):  # FAT and some network mounts have no modes.
                staged.chmod(mode)
            sync_file(staged)
            rename(staged, path)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        sync_folder(path.parent)


def _write_stream(stream: TensorStream, path: Path, metadata: dict[str, str]) -> None:
    """safetensors itself can only write tensors that all exist at once."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, like in stream.like.items():
        start, end = end, end + like.numel() * like.element_size()
        entry = json.loads(save({name: torch.empty(0, dtype=like.dtype)})[8:])[name]
        header[name] = entry | {"shape": list(like.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in stream.values:
            file.write(
                tensor.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data
            )


def _packed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous CPU tensors that share no memory, copying only those that need it."""
    packed = {}
    storages = set()
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise InputError(f"{name!r} cannot name a tensor in a file. Give it another name.")
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            raise InputError(
                f"{name} is not a dense tensor with data. Convert it, or save it as JSON state."
            )
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        packed[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return packed


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor of a file. Only a checksum can reveal a flipped bit in their values."""
    return read_noted_tensors(path)[0]


def read_noted_tensors(path: Path, cure: str = _CHECK_OR_RESTORE) -> tuple[dict[str, Tensor], str]:
    """The tensors and the note that was written with them. `cure` is the advice on damage."""
    with _opened(path, cure) as file:
        tensors = {name: _read(file, name) for name in file.offset_keys()}
        return tensors, (file.metadata() or {}).get("note", "")


class _OnDemand(Mapping[str, Tensor]):
    _paths: dict[str, Path]

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


class LazyTensors(_OnDemand):
    """The tensors of several files, each read when it is asked for. No file is held open."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = {}
        for path in paths:
            with _opened(path) as file:
                names = file.keys()
            for name in names:
                if self._paths.setdefault(name, path) != path:
                    raise InputError(
                        f"The tensor {name} is in both {self._paths[name]} and {path.name}. "
                        "Save each tensor in one part only."
                    )

    def __getitem__(self, name: str) -> Tensor:
        with _opened(self._paths[name]) as file:
            return _read(file, name)


class OpenTensors(_OnDemand):
    """Those of one file, read on demand. It is held open, so its replacement is not seen."""

    def __init__(self, path: Path, cure: str) -> None:
        with _explaining_damage(path, cure):
            self._file, self._cure = _open(path), cure
        self._paths = dict.fromkeys(self._file.offset_keys(), path)
        self.note: str = (self._file.metadata() or {}).get("note", "")

    def __getitem__(self, name: str) -> Tensor:
        with _explaining_damage(self._paths[name], self._cure):
            return _read(self._file, name)


def _open(path: Path) -> Any:
    # A mapped file cannot be deleted on Windows, and crashes its reader if it shrinks.
    return safe_open(path, framework="pt", backend="pread")


@contextlib.contextmanager
def _opened(path: Path, cure: str = _CHECK_OR_RESTORE) -> Iterator[Any]:
    with _explaining_damage(path, cure), _open(path) as file:
        yield file


@contextlib.contextmanager
def _explaining_damage(path: Path, cure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise DamagedFileError(f"Cannot read the tensors in {path} ({error}). {cure}") from error


def _read(file: Any, name: str) -> Tensor:
    # The copy has torch's own alignment, on which the rounding of some kernels depends.
    return file.get_tensor(name).clone()
