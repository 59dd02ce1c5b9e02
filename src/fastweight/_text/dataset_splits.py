"""Finds the train, validation and test files of a data set by their names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fastweight._text.read_options import TRAIN, VALIDATION, ReadOptions
from fastweight._text.skip_log import SkipLog
from fastweight._text.source import DATA_SUFFIXES, Source, format_suffix

_WORDS = {
    TRAIN: "train|training",
    VALIDATION: "validation|valid|val|dev|eval",
    "test": "test|testing",
}
_SPLIT_WORD = re.compile(
    "(?<![a-z])(?:{})(?![a-z])".format("|".join(f"(?P<{k}>{v})" for k, v in _WORDS.items()))
)
_SUFFIXES = DATA_SUFFIXES | {".txt", ".text", ".raw", ".tokens", ""}
_ABOUT_THE_DATA = re.compile(r"(^|/)(readme|licen[cs]e|citation|\.)[^/]*$", re.IGNORECASE)


class _Mention(NamedTuple):
    split: str
    prefix: str
    """What stands before the word. Splits of one data set share it."""


def split_named_in(relative: str) -> _Mention | None:
    """The file's own name decides, or else the nearest folder that names one split."""
    path = relative.lower()
    stop = len(path)
    if not _SPLIT_WORD.search(path) or format_suffix(path) not in _SUFFIXES:
        return None
    while stop > 0:
        start = path.rfind("/", 0, stop) + 1
        words = list(_SPLIT_WORD.finditer(path, start, stop))
        if len({word.lastgroup for word in words}) == 1:
            return _Mention(str(words[0].lastgroup), path[: words[0].start()])
        stop = start - 1
    return None


def apply_splits(
    files: Mapping[str, Source], options: ReadOptions, skip_log: SkipLog
) -> dict[str, Source]:
    """Those to read of one folder's or archive's files, which are given by their paths in it."""
    if options.splits is None or not (splits := _find_splits(files)):
        return dict(files)
    kept = {}
    for relative, source in files.items():
        if (split := splits.get(relative)) in options.splits:
            kept[relative] = source._replace(is_validation=split == VALIDATION)
        else:
            rule = f"in a data set's {split} split" if split else "beside a data set's splits"
            skip_log.leave_out(rule, source.path)
    return kept


def _find_splits(files: Mapping[str, Source]) -> dict[str, str]:
    """The split of each file that has one. Empty unless the files make a data set."""
    sizes = {path: file.size for path, file in files.items() if not _ABOUT_THE_DATA.search(path)}
    mentions = {path: mention for path in sizes if (mention := split_named_in(path))}
    trained = {prefix for split, prefix in mentions.values() if split == TRAIN}
    held_out = {prefix for split, prefix in mentions.values() if split != TRAIN}
    if trained & held_out:
        # A project's few test fixtures do not make it a data set.
        is_data_set = 2 * sum(sizes[path] for path in mentions) > sum(sizes.values())
    else:
        is_data_set = not held_out and len(mentions) == len(sizes)
    return {path: mention.split for path, mention in mentions.items()} if is_data_set else {}
