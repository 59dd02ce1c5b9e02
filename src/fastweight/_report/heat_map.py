"""One self-contained HTML page that colours text by its surprise."""

import bisect
import html
import itertools
from collections.abc import Iterator

from fastweight._escaping import harmless
from fastweight._inference.scoring.lines import Line, Ranking, ShadedLine
from fastweight._report.html_file import head

LEVELS = (3, 5, 7, 10)
"""The bits per byte at which each deeper colour begins."""
MOST_LINES = 20_000
"""A browser grows slow beyond this many. The rankings cover every line regardless."""
_MOST_RANKED = 20

_STYLE = """
:root { color-scheme: light dark; --faint: light-dark(#667, #99a); --rule: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 }
h2 { font-size: 1.05rem; margin-top: 2rem; border-bottom: 1px solid var(--rule) }
h2, td { overflow-wrap: anywhere }
p { color: var(--faint) }
p span { padding: .1em .5em; white-space: nowrap; color: CanvasText }
a { color: inherit }
table { border-collapse: collapse; font: 13px/1.45 ui-monospace, monospace }
td { padding: 0 .9em 0 0; vertical-align: top; white-space: break-spaces; tab-size: 4 }
td.n { text-align: right; color: var(--faint); white-space: nowrap; user-select: none }
td small { display: block; margin-top: .1em; color: var(--faint) }
td:has(small) { padding-bottom: .6em }
td.above { color: light-dark(#c00, #f77); font-weight: bold }
tr:target { outline: 2px solid Highlight }
tr { scroll-margin-top: 30vh }
.h1 { background: #fc03 } .h2 { background: #fa06 } .h3 { background: #f608 }
.h4 { background: #f22a }
"""


def levelled(line: ShadedLine) -> Iterator[tuple[str, int]]:
    """The line's text in parts, each with a level from 0 to `len(LEVELS)`."""
    for level, parts in itertools.groupby(line.runs(), lambda run: bisect.bisect(LEVELS, run[1])):
        yield "".join(text for text, _ in parts), level


def _escape(text: str) -> str:
    return html.escape(harmless(text))


class HeatMap:
    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._lines: list[ShadedLine] = []

    def add(self, line: ShadedLine) -> None:
        if len(self._lines) < MOST_LINES:
            self._lines.append(line)

    def page(self) -> str:
        return "\n".join(self._parts())

    def _parts(self) -> Iterator[str]:
        ranking = self._ranking
        anchors = {(line.path, line.number): index for index, line in enumerate(self._lines)}

        def link(label: str, path: str, number: int) -> str:
            index, label = anchors.get((path, number)), _escape(label)
            return label if index is None else f'<a href="#L{index}">{label}</a>'

        legend = " ".join(f'<span class="h{n}">{low}+</span>' for n, low in enumerate(LEVELS, 1))
        yield (
            f"{head('Surprise', _STYLE)}<h1>Surprise</h1>"
            f"<p>{ranking.summary()}. Bits per byte of each token: {legend}</p>"
        )
        yield "<h2>Most surprising files</h2><table>"
        for path, total in ranking.files()[:_MOST_RANKED]:
            yield f'<tr><td class="n">{total.bits_per_byte:.2f}<td>{link(path, path, 1)}</td>'
        yield "</table><h2>Most surprising lines</h2><table>"
        for line in ranking.lines()[:_MOST_RANKED]:
            place = link(f"{line.path}:{line.number}", line.path, line.number)
            yield f"<tr>{self._figure(line)}<td><small>{place}</small>{self._text(line)}</td>"
        for index, line in enumerate(self._lines):
            if line.number == 1:
                yield f"</table><h2>{_escape(line.path)}</h2><table>"
            cells = f'<td class="n">{line.number}{self._figure(line)}<td>{self._text(line)}</td>'
            yield f'<tr id="L{index}">{cells}'
        yield "</table>"
        if left_out := ranking.line_count - len(self._lines):
            yield f"<p>{left_out:,} more lines were scored and ranked, but are not shown.</p>"
        yield "</html>\n"

    def _figure(self, line: Line) -> str:
        figure = f"{line.bits_per_byte:.2f}" if self._ranking.is_ranked(line) else ""
        return f'<td class="n{" above" * self._ranking.is_above(line)}">{figure}'

    def _text(self, line: ShadedLine) -> str:
        parts = ((_escape(text), level) for text, level in levelled(line))
        spans = (f'<span class="h{n}">{text}</span>' if n else text for text, n in parts)
        return "".join(spans)
