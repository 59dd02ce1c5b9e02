"""The `fastweight` command: its subcommands, and how each kind of failure ends."""

import difflib
import errno
import itertools
import signal
import sys

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from fastweight._cli.flags import UnknownFlagError
from fastweight._cli.terminal import abandon, is_closed_terminal, show_error, show_notices
from fastweight._errors import FastweightError, InputError
from fastweight._plan.threads import threads_within_quota, yielding_when_contended
from fastweight._startup import mark_start

# The function of each command, imported only when it runs, and its line in the help.
COMMANDS = {
    "train": ("_cli.train:train", "Prepare, train and resume: the same command does all three."),
    "preview": ("_cli.preview:preview", "Show what would be read from a corpus, and how."),
    "prepare": ("_cli.train:prepare", "Only train the tokenizer and fill the token cache."),
    "eval": ("_cli.evaluate:evaluate", "Measure a model's loss on held-out text."),
    "generate": ("_cli.generate:generate", "Continue a prompt."),
    "score": ("_cli.score:score", "Rank files and lines by how much they surprise a model."),
    "lsp": ("_cli.lsp:lsp", "Suggest text in an editor, from the folder that it has open."),
    "serve": ("_cli.serve:serve", "Complete text for editors and other programs, over HTTP."),
    "info": ("_cli.results:info", "Show where a run stands."),
    "report": ("_cli.results:report", "Write an HTML page about one run or several."),
    "export": ("_cli.results:export", "Write a model for Hugging Face or the Axiom engine."),
    "train-semantic": (
        "_axiom.semantic.command:train_semantic",
        "Stand in for Axiom's trainer, set by AXIOM_* variables.",
    ),
}
_BROKEN_PIPE_STATUS = 141  # As a shell reports SIGPIPE, which Windows has no name for.


def _build_app(chosen: list[str]) -> App:
    app = App(
        name="fastweight",
        help="Turn a folder of text or code into a test-time-training language model.",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, (function, summary)) in enumerate(COMMANDS.items()):
        # A summary would hide the command's own, longer help.
        about = None if name in chosen else summary
        app.command(f"fastweight.{function}", name=name, help=about, sort_key=order)
    return app


def _attach_stdin(arguments: list[str]) -> list[str]:
    """The parser ends a list of paths at the first leading hyphen, even at a lone one."""
    for index, pair in enumerate(itertools.pairwise(arguments)):
        if pair == ("--context", "-"):
            return [*arguments[:index], "--context=-", *arguments[index + 2 :]]
    return arguments


def run(arguments: list[str], started: float | None = None) -> int:
    """Run one command line and return its exit status. A command returns its own, or None for 0."""
    mark_start(started)
    try:
        with show_notices(), threads_within_quota(), yielding_when_contended():
            app = _build_app(arguments[:1])
            status = app(_attach_stdin(arguments), exit_on_error=False, print_error=False)
        sys.stdout.flush()
        return status or 0
    except CycloptsError as error:
        show_error(_explain_usage(error, arguments[0]))
        return 2
    except FastweightError as error:
        show_error(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        abandon(sys.stdout)  # The reader has left, as `head` does.
        return _BROKEN_PIPE_STATUS
    except OSError as error:
        if is_closed_terminal(error):
            abandon(sys.stdout)
            return 128 + signal.SIGHUP
        # Writes to our own files explain themselves, so this one was to stdout.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename:
            raise
        abandon(sys.stdout)
        show_error(f"Could not write the output: {error.strerror}. Free some space.")
        return 1


def _explain_usage(error: CycloptsError, command: str) -> str:
    error.verbose = False
    cause = str(error)
    if isinstance(error, UnknownFlagError):
        arguments = _build_app([command])[command].assemble_argument_collection()
        flags = [name for argument in arguments for name in argument.names]
        close = difflib.get_close_matches(cause.partition("=")[0], flags, n=1)
        cause = f"Unknown option: {cause}." + (f" Did you mean {close[0]}?" if close else "")
    elif isinstance(error, UnusedCliTokensError):
        cause = f"{command} does not take {', '.join(map(repr, error.unused_tokens or ()))}."
        if command == "generate":
            cause += " Give a prompt with --prompt, in quotes if it has spaces."
    program = f"fastweight {command}" if command in COMMANDS else "fastweight"
    return f"{cause} See `{program} --help`."
