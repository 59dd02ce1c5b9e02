"""Where a position lies in its line, which a small network cannot count out for itself.

csrc/recall_lookup/layout.h is the twin of this file.
"""

import numpy as np
import numpy.typing as npt

from fastweight._recall.spelling import LastBytes

_WIDEST, _DEEPEST = 160, 32


def layout_summary(text: LastBytes) -> npt.NDArray[np.float64]:
    """[..., LAYOUT_SUMMARY], each of about the size of 1."""
    start, (above, indented_above, stop) = text.line_start(text.ends), text.line_above
    column, width = (np.minimum(x, _WIDEST) for x in (text.ends - start, stop - above))
    indents = text.on_over(text.is_blank, start, text.ends) - start, indented_above - above
    return np.stack(
        [
            *(column / 40, width / 40, np.tanh((column - width) / 10)),
            *(np.minimum(each, _DEEPEST) / 8 for each in indents),
            *(text.open_bracket == each for each in b"([{"),
            *(text.count(text.among(each), start, text.ends) % 2 for each in (b'"', b"'")),
            *(text.in_word, text.begins_line),
        ],
        -1,
    )
