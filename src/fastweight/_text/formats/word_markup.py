"""Makes a Word file's markup say what its pages show: with equations, and without hidden text."""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

from lxml import etree

_OFF = ("0", "false", "off")
_OPEN_ENDED = ("f", "sSub", "sSup", "sSubSup", "limLow", "limUpp")
"""On one line, nothing shows where these end."""


def as_shown(parts: Mapping[str, bytes]) -> tuple[io.BytesIO, int]:
    """A file of these parts for mammoth, which knows neither; and how many runs were hidden."""
    file, hidden = io.BytesIO(), 0
    styles = _hiding_styles(parts.get("word/styles.xml"))
    with zipfile.ZipFile(file, "w") as packed:
        for name, content in parts.items():
            may_change = any(styles.values()) or b"vanish" in content or b"oMath" in content
            if may_change and name.startswith("word/"):
                root = _parse(content)
                hidden += _remove_hidden(root, styles)
                _spell_equations(root)
                content = etree.tostring(root)
            packed.writestr(name, content)
    return file, hidden


def _parse(content: bytes) -> Any:
    return etree.fromstring(content, etree.XMLParser(resolve_entities=False))


def _name(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _find(element: Any, path: str) -> Any:
    """In any namespace, since strict files have their own."""
    return element.find("/".join(f"{{*}}{step}" for step in path.split("/")))


def _setting(element: Any, path: str, default: Any = None, attribute: str = "val") -> Any:
    found = _find(element, path) if path else element
    if found is None:
        return default
    return next((x for key, x in found.attrib.items() if key.endswith(f"}}{attribute}")), "")


def _hides(element: Any) -> bool | None:
    """None if a run or style does not say."""
    value = _setting(element, "rPr/vanish")
    return None if value is None else value not in _OFF


def _hiding_styles(content: bytes | None) -> dict[str, bool | None]:
    if content is None or b"vanish" not in content:
        return {}
    styles = {_setting(x, "", attribute="styleId"): x for x in _parse(content).iter("{*}style")}

    def hides(name: str | None, seen: frozenset[str | None]) -> bool | None:
        if name not in styles or name in seen:
            return None
        own = _hides(styles[name])
        return hides(_setting(styles[name], "basedOn"), seen | {name}) if own is None else own

    return {name: hides(name, frozenset()) for name in styles}


def _remove_hidden(root: Any, styles: Mapping[str, bool | None]) -> int:
    count = 0
    for run in list(root.iter("{*}r")):
        paragraph = next(run.iterancestors("{*}p"), run)
        names = _setting(run, "rPr/rStyle"), _setting(paragraph, "pPr/pStyle")
        says = (_hides(run), *map(styles.get, names))
        if next((each for each in says if each is not None), False):
            count += _find(run, "t") is not None
            # A field's marks must stay, or mammoth would not find its end.
            run[:] = [child for child in run if _name(child) in ("fldChar", "instrText")]
    return count


def _spell_equations(root: Any) -> None:
    word = root.tag.removesuffix(_name(root))
    for kind in ("{*}oMathPara", "{*}oMath"):
        for equation in list(root.iter(kind)):
            run = etree.Element(f"{word}r")
            etree.SubElement(run, f"{word}t").text = _spell(equation)
            if _name(equation.getparent()) in ("body", "tc"):
                (paragraph := etree.Element(f"{word}p")).append(run)
                run = paragraph
            equation.getparent().replace(equation, run)


def _spell(element: Any) -> str:
    """Much as in Word's own linear format: (a+b)/2, x^2, √(x)."""
    name = _name(element)
    if name == "t":
        return element.text or ""
    children = [x for x in element if not _name(x).endswith(("Pr", "del", "moveFrom"))]
    parts = list(map(_spell, children))
    match name:
        case "f":
            bar = "¦" if _setting(element, "fPr/type") == "noBar" else "/"
            return bar.join(map(_grouped, parts))
        case "rad":
            return f"√({'&'.join(filter(None, parts))})"
        case "d":
            between = _setting(element, "dPr/sepChr", "|").join(parts)
            opening = _setting(element, "dPr/begChr", "(")
            return opening + between + _setting(element, "dPr/endChr", ")")
        case "nary":
            sign = _setting(element, "naryPr/chr", "∫")
            return " ".join([sign + "".join(parts[:-1]), *parts[-1:]])
        case "acc":
            return _grouped("".join(parts)) + _setting(element, "accPr/chr", "\u0302")
        case "bar":
            return "¯" + _grouped("".join(parts))
        case "func" | "oMathPara":
            return " ".join(parts)
        case "mr":
            return ", ".join(parts)
        case "m" | "eqArr":
            return "; ".join(parts)
    text, outer = _joined(children, parts), _name(element.getparent())
    if name in ("sub", "sup", "lim") and text:
        return ("^" if name == "sup" or outer == "limUpp" else "_") + _grouped(text)
    is_base = name == "e" and outer.startswith("sS")
    return _grouped(text) if is_base and any(_name(x) in _OPEN_ENDED for x in children) else text


def _joined(children: list[Any], parts: list[str]) -> str:
    """A space keeps 2 1/2 from 21/2."""
    text, was_open = "", False
    for child, part in zip(children, parts, strict=True):
        if text[-1:].isalnum() and part[:1].isalnum() and (was_open or _name(child) == "f"):
            text += " "
        text, was_open = text + part, _name(child) in _OPEN_ENDED
    return text


def _grouped(text: str) -> str:
    return text if len(text) == 1 or text.isdigit() else f"({text})"
