"""Tells which lines of a log go on with the event before them, as those of a stack trace do."""

import enum
import re

_TRACEBACK = "Traceback (most recent call last):"
# What others put before each line that a program prints.
_WRAPPER = re.compile(
    r"""(?: (?P<source>[\w.-]+[-_]\d+) \ ++\|\ ?                # Docker Compose
      | \S{20,40} \ std(?:out|err)\ [FP]\ ?                    # Kubernetes
      | [^\[]{15,99}+ (?P<process>\[\d++\]) :\                 # syslog
    )? (?: \ ++[|+]\ (?:Exception\ Group\ )? )?                # Python's groups of exceptions""",
    re.VERBOSE,
)
_CALL = r"""(?: at\ (?:async\ |new\ )? [^\s(]++ (?:\ \[as\ \w++\])? \ ?\([^()]{0,300}+\)
      | at\ \S+:\d++
      | \.\.\.\ \d++\ (?:more|common\ frames\ omitted)
    ) (?: \ ~?\[\S*\] | \ \{ )? \s*+$"""
_LATER_CALL = re.compile(rf"(?: \t | \ \  ) {_CALL}", re.VERBOSE)
_FRAME = re.compile(
    rf"""(?:\s++|\#011) (?: {_CALL}                               # Java and JavaScript
        | at\ [\w<>`]++\.\S | ---\ End\ of                       # .NET
        | from\ \S+:\d++:in\                                     # Ruby
        | \d++:\ ++(?:0x\w++\ -\ )?(?:\S*::|<|\w++\s*$)          # Rust
        | \S+\.(?:go|s):\d++(?:\ \+0x\w++)?\s*$ )                # Go
    | goroutine\ \d++\ \[ | created\ by\ \S+\.
    | (?: panic | [\w./()*-]{{1,200}}\.\w++ ) \( (?: \{{?0x | \.\.\. | \)\s*$ )
    | \s*+ \#\d++\ ++(?:0x|/|\{{main|\[internal)                 # C and PHP
    | (?i:stack\ (?:back)?trace:\s*$) | \s*+ (?: [}})\]]++[,;]?\s*$ | \+-[+-] )
    | During\ handling\ of\ the\ above | The\ above\ exception\ was
    | ==>\ .*\ <==$                                              # What tail adds""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(
    r"Caused by: |(?:Uncaught |Unhandled exception\. )?[\w.$]*(?:Error|Exception)(?::|\s*$)"
)
_OWN_START = re.compile(r"\[?\s*+\d|TRACE|DEBUG|INFO|WARN|ERROR|FATAL|[A-Z][a-z]{2} +\d")


class Role(enum.Enum):
    OPENS = enum.auto()
    CONTINUES = enum.auto()
    FRAME = enum.auto()
    """It says where, and never what. A blank line counts as one."""


class Events:
    """Looks only backwards, so that no line has to wait for the next."""

    def __init__(self) -> None:
        self._opener: tuple[str | None, int] | None = None
        """Which program printed the event's first line, and how far that was indented."""
        self._traceback: tuple[str | None, int] | None = None
        """Likewise for one of Python's that has not ended."""
        self._is_in_trace = False

    def role_of(self, line: str) -> Role:
        wrapper = _WRAPPER.match(line)
        assert wrapper is not None
        source, line = wrapper["source"] or wrapper["process"], line[wrapper.end() :]
        role = self._in_traceback(source, line) or self._otherwise(source, line)
        self._is_in_trace = role is not Role.OPENS or "Exception" in line or "Error" in line
        return role

    def _in_traceback(self, source: str | None, line: str) -> Role | None:
        before, found, after = line.partition(_TRACEBACK)
        if found and not after.strip():
            self._traceback = source, len(before)
            return None if before.strip() else Role.FRAME  # A logger's message may come first.
        if self._traceback is None or self._traceback[0] != source:
            return None
        if line.startswith("  ") or line.startswith("  ", self._traceback[1]):
            return Role.FRAME
        self._traceback = None
        return Role.CONTINUES if line.strip() else Role.FRAME

    def _otherwise(self, source: str | None, line: str) -> Role:
        indent = len(line) - len(line.lstrip())
        if indent == len(line) or _FRAME.match(line):
            return Role.FRAME
        if self._is_in_trace and _LATER_CALL.search(line):  # A logger has headed each line.
            return Role.FRAME
        if self._opener and self._opener[0] == source:
            is_deeper = indent > self._opener[1] and not _OWN_START.match(line, indent)
            if is_deeper or _EXCEPTION.match(line, indent):
                return Role.CONTINUES
        self._opener = source, indent
        return Role.OPENS
