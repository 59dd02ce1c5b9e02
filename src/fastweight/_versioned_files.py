"""JSON files that name their format and version, and carry a checksum of all that they say."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastweight._errors import DamagedFileError, InputError
from fastweight._files import write_atomic

RESTORE = "Restore it from a copy."


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def encode_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, allow_nan=False) + "\n").encode()


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    return {**content, "checksum": hash_json(content)}


def pop_checksum(content: dict[str, Any], is_required: bool) -> bool:
    """Take it out, and say whether the rest matches it. Early versions of a format have none."""
    if "checksum" not in content:
        return not is_required
    return bool(content.pop("checksum") == hash_json(content))


def write_versioned(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    write_atomic(path, encode_json(with_checksum({"format": kind, "version": version, **content})))


def read_versioned(
    path: Path, kind: str, newest_version: int, cure: str = RESTORE, *, checksum_since: float = 1
) -> dict[str, Any]:
    """Read what `write_versioned` wrote. `cure` is the advice if it is damaged or missing.

    From the version `checksum_since` on, a file that has no checksum is damaged.
    """
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise DamagedFileError(f"{path} is missing. {cure}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check it.") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is not valid JSON ({error}). {cure}") from error
    if (
        not isinstance(content, dict)
        or content.get("format") != kind
        or type(content.get("version")) is not int
    ):
        raise DamagedFileError(f"{path} is damaged, or is not a {kind} file. {cure}")
    is_whole = pop_checksum(content, content["version"] >= checksum_since)
    refuse_newer_version(path, content["version"], newest_version, None if is_whole else cure)
    if not is_whole:
        raise DamagedFileError(
            f"{path} is damaged or was edited: it does not match its checksum. {cure}"
        )
    return content


def refuse_newer_version(
    path: Path, version: object, newest_version: int, cure_of_damage: str | None = None
) -> None:
    """`cure_of_damage` is for a file that fails its checksum, perhaps in the version itself."""
    if isinstance(version, int) and version > newest_version:
        doubt = f" If no later release wrote it, it is damaged. {cure_of_damage}"
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {newest_version}. "
            f"Upgrade fastweight.{'' if cure_of_damage is None else doubt}"
        )
