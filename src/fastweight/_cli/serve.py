"""`fastweight serve`"""

import os
from importlib.util import find_spec
from pathlib import Path

from fastweight._cli import flags
from fastweight._cli.terminal import say
from fastweight._errors import InputError
from fastweight._startup import quick_imports


def serve(
    model: Path,
    /,
    *,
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
        model: A run folder, a model folder or an Axiom .bin file.
        port: 0 takes any free one.
        host: The address to listen on. Any but loopback needs an API key.
        api_key: What clients must send as their bearer token. FASTWEIGHT_API_KEY also gives it.
        allow_host: Another name by which clients reach this machine. May be repeated.
        context: Files and folders to read once, before every prompt.
        memory: Start from what `generate --save-memory` stored.
    """
    if not all(map(find_spec, ("pydantic", "starlette", "uvicorn"))):
        raise InputError("serve needs more packages: pip install 'fastweight[serve]'")
    from fastweight._serve.listening import KEY_VARIABLE, listen, run_server, url_of

    key = os.environ.get(KEY_VARIABLE) or None if api_key is None else api_key
    listener, access = listen(host, port, key, allow_host)
    with listener:
        with quick_imports():
            from fastweight._inference.suggesting.suggester import check_confidence
            from fastweight._serve.completer import Completer
            from fastweight._serve.routes import Application

        check_confidence(min_confidence)
        loaded = using.load(model)
        known = loaded._starting_point(loaded.load_memory(memory) if memory else None, False)
        if known._scorer.evaluator:
            raise InputError(
                f"{memory} was made with --adapt, which serve cannot do. Make another."
            )
        if context:
            known = loaded.read(context, memory=known, **reading.keywords())
        completer = Completer(known, loaded._healer, min_confidence)
        application = Application(completer, model.resolve().name, access)
        say(f"Serving {model} at {url_of(listener)} (recall: {loaded.recall}). Ctrl-C stops it.")
        run_server(application, listener, application.stop)
