"""Tells which lines of a log go on with the event before them, as those of a stack trace do."""

import enum
import re

_TRACEBACK = "Traceback (most recent call last):"
# A syslog or a container's runtime may have put its own header before these.
_INDENTED_FRAME = re.compile(
    r"""(?: \t | \ \  | \#011 )
    (?: at\ (?:async\ |new\ )? [^\s(]++ (?:\ \[as\ \w++\])? \ ?\([^()]{0,300}+\) (?:\ ~?\[\S*\])?
      | at\ \S+:\d++
      | \.\.\.\ \d++\ (?:more|common\ frames\ omitted)
    ) \s*+$""",
    re.VERBOSE,
)
_FRAME = re.compile(
    r"""\s++ (?: at\ [\w<>`]++\.\S | ---\ End\ of          # .NET
        | from\ \S+:\d++:in\                                 # Ruby
        | \d++:\ ++(?:0x\w++\ -\ )?(?:\S*::|<|\w++\s*$)      # Rust
        | \S+\.(?:go|s):\d++(?:\ \+0x\w++)?\s*$ )            # Go
    | goroutine\ \d++\ \[ | created\ by\ \S+\. | (?:panic|\S+\.\w++)\((?:\{?0x|\.\.\.|\)\s*$)
    | \s*+ \#\d++\ ++(?:0x|/|\{main|\[internal)               # C and PHP
    | (?i:stack\ (?:back)?trace:\s*$)
    | During\ handling\ of\ the\ above | The\ above\ exception\ was""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(
    r"(?:Uncaught |Unhandled exception\. )?[\w.$]*(?:Error|Exception|Throwable)(?::|\s*$)"
)
_OWN_START = re.compile(
    r"\s*+(?:\[?\s*+\d|(?:TRACE|DEBUG|INFO|WARN|ERROR|FATAL)|[A-Z][a-z]{2} +\d)"
)


class Role(enum.Enum):
    OPENS = enum.auto()
    CONTINUES = enum.auto()
    FRAME = enum.auto()
    """It says where, and never what. A blank line counts as one."""


class Events:
    """Looks only backwards, so that no line has to wait for the next."""

    def __init__(self) -> None:
        self._indent: int | None = None
        self._traceback_column: int | None = None

    def role_of(self, line: str) -> Role:
        if (column := line.find(_TRACEBACK)) >= 0 and not line[column + len(_TRACEBACK) :].strip():
            self._traceback_column = column
            # A logger may have put its message before it.
            return Role.OPENS if line[:column].strip() else Role.FRAME
        if self._traceback_column is not None:
            if line.startswith("  ") or line.startswith("  ", self._traceback_column):
                return Role.FRAME
            self._traceback_column = None
            return Role.CONTINUES
        indent = len(line) - len(line.lstrip())
        if indent == len(line) or _FRAME.match(line) or _INDENTED_FRAME.search(line):
            return Role.FRAME
        if "Caused by: " in line or _EXCEPTION.match(line, indent):
            return Role.CONTINUES
        if self._indent is not None and indent > self._indent and not _OWN_START.match(line):
            return Role.CONTINUES
        self._indent = indent
        return Role.OPENS
