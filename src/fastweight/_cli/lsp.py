"""`fastweight lsp`"""

import os
from importlib.util import find_spec
from typing import Annotated

from cyclopts import Parameter

from fastweight._cli import flags
from fastweight._config import check_confidence
from fastweight._errors import InputError
from fastweight._startup import keep_few_matrix_kernels
from fastweight._text.read_options import ReadOptions


def lsp(
    *,
    base: flags.Base = None,
    min_confidence: flags.MinConfidence = None,
    include: flags.Repeatable = (),
    exclude: flags.Repeatable = (),
    keep_secrets: bool = False,
    stdio: Annotated[bool, Parameter(show=False)] = False,  # Some editors always add it.
) -> None:
    """Suggest text in an editor, as a language server on standard input and output.

    It trains a model of each workspace folder by itself, and follows the changes to its files.

    Args:
        include: Read only the files that match this glob. May be repeated.
        exclude: Leave out the files that match this glob. May be repeated.
        keep_secrets: Read files such as .env, and leave keys, tokens and passwords in the text.
    """
    if not all(map(find_spec, ("platformdirs", "pygls", "watchfiles"))):
        raise InputError("lsp needs more packages: pip install 'fastweight[lsp]'")
    check_confidence(min_confidence)
    keep_few_matrix_kernels()
    from fastweight._serve.language_server import SuggestionServer

    options = ReadOptions(include=include, exclude=exclude, keep_secrets=keep_secrets)
    server = SuggestionServer(options, min_confidence, flags.checked_base(base))
    server.start_io()
    server.close()
    os._exit(0)  # A thread may be inside torch, which aborts if Python ends around it.
