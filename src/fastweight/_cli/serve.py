"""`fastweight serve`"""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fastweight._cli import flags
from fastweight._cli.terminal import say, terminal_progress
from fastweight._config import check_confidence
from fastweight._errors import InputError
from fastweight._progress import log
from fastweight._startup import keep_few_matrix_kernels, quick_imports
from fastweight._text.read_options import ReadOptions

if TYPE_CHECKING:
    from fastweight._inference.generation.memory import Memory
    from fastweight._inference.generation.token_healing import TokenHealer


def serve(
    model: Path,
    /,
    *,
    watch: Path | None = None,
    base: flags.Base = None,
    port: int = 8012,
    host: str = "127.0.0.1",
    api_key: str | None = None,
    allow_host: flags.Repeatable = (),
    context: flags.Context = (),
    memory: Path | None = None,
    min_confidence: flags.MinConfidence = None,
    using: flags.LoadingFlags = flags.DEFAULT_LOADING,
    reading: flags.ContextFlags = flags.DEFAULT_CONTEXT,
) -> None:
    """Complete text for editors and other programs, through OpenAI's and llama.cpp's routes.

    Args:
        model: A run folder, a model folder or an Axiom .bin file. Any other folder is a project,
            for which it trains a model by itself, and whose changes it follows.
        watch: Recall this folder as it changes, in place of the model's own corpus.
        port: 0 takes any free one.
        host: The address to listen on. Any but loopback needs an API key.
        api_key: What clients must send as their bearer token. FASTWEIGHT_API_KEY also gives it.
        allow_host: Another name by which clients reach this machine. May be repeated.
        context: Files and folders to read once, before every prompt.
        memory: Start from what `generate --save-memory` stored.
    """
    if not all(map(find_spec, ("platformdirs", "pydantic", "starlette", "uvicorn", "watchfiles"))):
        raise InputError("serve needs more packages: pip install 'fastweight[serve]'")
    from fastweight._serve.listening import KEY_VARIABLE, listen, run_server, url_of

    check_confidence(min_confidence)
    base = flags.checked_base(base)
    keep_few_matrix_kernels()
    key = os.environ.get(KEY_VARIABLE) or None if api_key is None else api_key
    listener, access = listen(host, port, key, allow_host)
    with listener, contextlib.ExitStack() as stack:
        with quick_imports():
            from fastweight._serve.completer import Completer
            from fastweight._serve.routes import Application
            from fastweight._storage.model_paths import is_project

        start = None
        if not is_project(model):
            if base:
                raise InputError(f"{model} is a model, and --base is for a folder of sources.")
            start = _load(model, using, bool(watch), context, memory, reading)
        elif watch or context or memory or using != flags.DEFAULT_LOADING:
            raise InputError(
                f"{model} is not a model. As a folder of sources, it takes no --watch, --context, "
                "--memory, --recall, --device, --precision or --tokenizer."
            )
        if start and not watch:
            fixed = Completer(*start, min_confidence)
            completer, about = lambda: fixed, f"recall: {start[0]._stored.recall}"
        else:
            from fastweight._serve.tree_completer import following
            from fastweight._workspace.tree_recall import TreeRecall
            from fastweight._workspace.workspace import Workspace

            options, given = ReadOptions(**reading.keywords()), start and TreeRecall(*start)
            workspace = Workspace(
                watch or model, options, terminal_progress(), log.warning, given, base
            )
            stack.callback(workspace.close)
            workspace.start()
            completer, about = following(workspace, min_confidence), f"following {workspace.root}"
        application = Application(completer, model.resolve().name, access)
        say(f"Serving {model} at {url_of(listener)} ({about}). Ctrl-C stops it.")
        run_server(application, listener, application.stop)


def _load(
    path: Path,
    using: flags.LoadingFlags,
    is_watching: bool,
    context: Sequence[str],
    memory: Path | None,
    reading: flags.ContextFlags,
) -> "tuple[Memory, TokenHealer | None]":
    if is_watching and using.recall == "document":
        raise InputError("--watch recalls the folder, and --recall document would leave it out.")
    # The folder takes the corpus's place.
    model = (dataclasses.replace(using, recall="document") if is_watching else using).load(path)
    if is_watching and model._network.recall_mode != "corpus":
        raise InputError(
            f"{path} was not trained to recall a corpus, so it cannot follow a folder."
        )
    known = model._starting_point(model.load_memory(memory) if memory else None, False)
    if known._scorer.evaluator:
        raise InputError(f"{memory} was made with --adapt, which serve cannot do. Make another.")
    if context:
        known = model.read(context, memory=known, **reading.keywords())
    return known, model._healer
