"""The one way through a run, for commands and Python alike: resolve, prepare, plan, loop."""

import contextlib
import dataclasses
import functools
import gc
import os
import sys
import time
from typing import Any

from fastweight._distributed.process_group import ProcessGroup
from fastweight._errors import InputError, PassTooLargeError
from fastweight._plan.preparation_limits import warning_if_late
from fastweight._plan.run_file import RunFile, claim
from fastweight._startup import loading_torch, quick_imports
from fastweight._tokens.token_cache import DamagedCacheError, TokenCache
from fastweight._train.prepare import open_prepared, prepare
from fastweight._train.resolve import Intent, Request
from fastweight._train.run_summary import TrainResult


def launch(request: Request) -> TrainResult:
    """Train until the run ends or pauses. After a fault that can be mended, begin again."""
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(_processes(request.settings.rank_timeout))
        stack.enter_context(group.working_on("the preparation"))
        group.on_rank_zero(lambda: stack.enter_context(claim(request.run)), is_slow=True)
        check_tokens = False
        while True:
            try:
                return _attempt(request, group, check_tokens)
            except DamagedCacheError:  # Shards are checked as they are read, so at any step.
                if check_tokens or request.is_piped or not request.corpus:
                    raise
                check_tokens = True
            except PassTooLargeError as error:
                from fastweight._train.planning import store_smaller_passes

                failure = request.run, error.windows, group.world_size
                if not group.on_rank_zero(functools.partial(store_smaller_passes, *failure)):
                    raise
                request = _without_a_pipe(request)
            gc.collect()  # The network is in reference cycles, and must make room for the next.
            # The time until now is in the checkpoint, or is lost as it would be to a kill.
            request = dataclasses.replace(request, started=time.monotonic())


def _attempt(request: Request, group: ProcessGroup, check_tokens: bool) -> TrainResult:
    on_all_ranks = functools.partial(group.on_all_ranks, is_slow=True)
    stored = group.on_rank_zero(lambda: RunFile.read(request.run), is_slow=True)
    deadline = request.settings.time if stored.plan is None and group.is_rank_zero else None
    with warning_if_late(deadline, request.started), loading_torch() as load_torch:
        with quick_imports():
            intent = on_all_ranks(lambda: Intent(request, stored, group.world_size))
        _require_one_kind_of_device(intent.recipe.device_type, group)
        # Not before the text is read: readers import libraries, and two importers can deadlock.
        first = functools.partial(prepare, intent, check=check_tokens, before_tokenizing=load_torch)
        own = on_all_ranks(lambda: first() if group.is_rank_zero else None)
        prepared = on_all_ranks(lambda: own or open_prepared(intent))
    with quick_imports():
        from fastweight._train.conclusion import conclude
        from fastweight._train.planning import plan_trainer

    trainer = plan_trainer(intent, prepared, group)
    reason = trainer.run(request.started, request.progress, request.settings.stop_after)
    return conclude(trainer, reason)


def prepare_only(request: Request) -> TokenCache:
    """The first two phases, as for a run on a CPU that has all the time it needs."""
    settings = dataclasses.replace(request.settings, time=None, device="cpu", tensorboard=False)
    with claim(run := request.run):
        intent = Intent(dataclasses.replace(request, settings=settings), RunFile.read(run), 1)
        return prepare(intent, check=True).cache


def _processes(timeout: float | None) -> contextlib.AbstractContextManager[ProcessGroup]:
    """Those that torchrun started, or the caller's own process group, or this one alone."""
    dist = sys.modules.get("torch.distributed")
    has_group = dist is not None and dist.is_available() and dist.is_initialized()
    if not has_group and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return contextlib.nullcontext(ProcessGroup())
    with quick_imports():
        from fastweight._distributed.gloo_group import join_process_group
    return join_process_group(timeout)


def _require_one_kind_of_device(device_type: str, group: ProcessGroup) -> None:
    if all(group.all_max(device_type == "cpu", device_type != "cpu")):
        raise InputError(
            "Some of the processes have a GPU that works, and some have none. Mend or leave out "
            "those machines, or give --device cpu."
        )


def _without_a_pipe(request: Request) -> Request:
    """It cannot be read a second time, but its tokens are in the run."""
    if not request.is_piped:
        return request
    unset: dict[str, Any] = dict.fromkeys(request.settings.given("Data"))
    settings = dataclasses.replace(request.settings, **unset)
    return dataclasses.replace(request, corpus=(), settings=settings)
