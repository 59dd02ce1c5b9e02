"""Finds the train, validation and test files of a data set by their names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fastweight._text.read_options import TRAIN, VALIDATION, ReadOptions
from fastweight._text.skip_log import SkipLog
from fastweight._text.source import DATA_FORMATS, Source, format_suffix

_WORDS = {
    TRAIN: "train|training",
    VALIDATION: "validation|valid|val|dev|eval",
    "test": "test|testing",
}
_SPLIT_WORD = re.compile(
    "(?<![a-z])(?:{})(?![a-z])".format("|".join(f"(?P<{k}>{v})" for k, v in _WORDS.items()))
)
_TEXT_SUFFIXES = (
    "txt text raw tokens xml conll conllu"
    " src tgt trg source target ar de en es fr hi it ja ko nl pt ro ru vi zh"  # Of translations.
)
# Only their folders count, since a manual may well have a "training.md" and a "testing.md".
_PAGE_SUFFIXES = frozenset({".md", ".rst", ".html", ".htm", ".pdf", ".docx", ".epub", ".eml"})
_SUFFIXES = {"", *DATA_FORMATS, *_PAGE_SUFFIXES, *(f".{each}" for each in _TEXT_SUFFIXES.split())}
_ABOUT_THE_DATA = re.compile(r"(^|/)(readme|licen[cs]e|citation|\.)[^/]*$", re.IGNORECASE)


class _Mention(NamedTuple):
    split: str
    prefix: str
    """What stands before the word. Splits of one data set share it."""


def split_called(key: str) -> str | None:
    return match.lastgroup if (match := _SPLIT_WORD.search(key.lower())) else None


def training_pattern(key: str) -> str:
    """What the train split would be called beside the split of this name."""
    return "(?i:{})".format(_SPLIT_WORD.sub(f"(?:{_WORDS[TRAIN]})", re.escape(key.lower())))


def rule_for_split(split: str | None) -> str:
    return f"in a data set's {split} split" if split else "beside a data set's splits"


def split_named_in(relative: str) -> str | None:
    mentions = _mentions(relative)
    return mentions[-1].split if mentions else None


def _mentions(relative: str) -> list[_Mention]:
    """One for each part of the path that names a single split, from the outermost on."""
    path, mentions = relative.lower(), []
    if _SPLIT_WORD.search(path) and (suffix := format_suffix(path)) in _SUFFIXES:
        for part in re.finditer("[^/]+/" if suffix in _PAGE_SUFFIXES else "[^/]+", path):
            words = list(_SPLIT_WORD.finditer(path, *part.span()))
            if len({word.lastgroup for word in words}) == 1:
                mentions.append(_Mention(str(words[0].lastgroup), path[: words[0].start()]))
    return mentions


def apply_splits(
    files: Mapping[str, Source], options: ReadOptions, skip_log: SkipLog
) -> dict[str, Source]:
    """Those to read of one folder's or archive's files, which are given by their paths in it."""
    if options.splits is None or not (splits := _find_splits(files, skip_log)):
        return dict(files)
    kept = {}
    for relative, source in files.items():
        if (split := splits.get(relative)) in options.splits:
            kept[relative] = source._replace(is_validation=split == VALIDATION)
        else:
            skip_log.leave_out(rule_for_split(split), source.path)
    return kept


def _find_splits(files: Mapping[str, Source], skip_log: SkipLog) -> dict[str, str]:
    """The split of each file that has one. Empty unless the files make a data set."""
    if not any(TRAIN in path.lower() for path in files):
        return {}
    sizes = {path: file.size for path, file in files.items() if not _ABOUT_THE_DATA.search(path)}
    mentions = {path: found for path in sizes if (found := _mentions(path))}
    every = {mention for found in mentions.values() for mention in found}
    trained = {prefix for split, prefix in every if split == TRAIN}
    forks = trained & {prefix for split, prefix in every if split != TRAIN}
    # Where the splits part decides: "train/blood-test.txt" trains, "training/test.txt" may not.
    splits = {
        path: next((each for each in found if each.prefix in forks), found[-1]).split
        for path, found in mentions.items()
    }
    # A project's few test fixtures do not make it a data set.
    if 2 * sum(sizes[path] for path in mentions) <= sum(sizes.values()):
        return {}
    held_out = [path for path, split in splits.items() if split != TRAIN]
    if trained and held_out and not forks:
        skip_log.doubt(
            "unclear splits",
            f"{files[held_out[0]].path} may be a {splits[held_out[0]]} split, but is trained on, "
            "since no train split is named like it. To keep it out, give --exclude or --val.",
        )
    return splits if forks or (not held_out and len(splits) == len(sizes)) else {}
