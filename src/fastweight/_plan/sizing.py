"""Makes the plan of a new run: the recipe's choices, under the user's settings and the memory."""

import dataclasses
import math

from fastweight._errors import InputError
from fastweight._model.architecture import Size
from fastweight._model.recipe import Recipe
from fastweight._plan.footprint import (
    HEADROOM,
    MIB,
    Footprint,
    ceiling,
    estimate_footprint,
    format_bytes,
)
from fastweight._plan.hardware import Hardware
from fastweight._plan.plan import Plan, Stage
from fastweight._progress import log
from fastweight._tokens.token_cache import TokenCache

# Larger passes fall out of a CPU's cache and get slower, however much memory there is.
_MOST_CPU_TOKENS_AT_ONCE = 2048
# With rarer echoes, a model mistrusts a line that comes again among similar ones.
_TOKENS_FOR_AN_ECHO = 256
_STEPS_PER_STEP_OF_EVALUATION = 30
_FEWEST_TIMED_EVALUATIONS, _FEWEST_VALIDATION_TOKENS = 5, 4096
# Settings about which the recipe has no opinion. If one is not given, the plan has a default.
_TAKEN_AS_GIVEN = (
    *("epochs", "time", "seed", "init_from", "last_token_only", "schedule", "clip_norm"),
    *("clip_value", "precision", "loss_scaling", "loss_scale", "checkpoint_every"),
    *("keep_checkpoints", "patience", "min_improvement", "memory_budget", "device", "parallel"),
    *("compile", "tensorboard"),
)


def fit_to_memory(plan: Plan, hardware: Hardware, given: int | None) -> tuple[Plan | None, float]:
    """The plan with a micro-batch that fits, if there is one; and the memory that it takes."""
    footprint = estimate_footprint(plan, hardware)
    own_windows = math.ceil(plan.batch_size / hardware.processes)
    limit = plan.memory_budget or ceiling(hardware.device)

    def windows_for(needs: Footprint) -> int:
        most = max(0, needs.windows_within(limit))
        if given is not None:
            return wanted if (wanted := min(given, own_windows)) <= most else 0
        if hardware.device.type == "cpu":
            most = min(most, max(1, _MOST_CPU_TOKENS_AT_ONCE // plan.window))
        return most and math.ceil(own_windows / math.ceil(own_windows / most))

    if not (windows := windows_for(footprint)):
        return None, footprint.at(min(given or 1, own_windows))
    # Exchanging once a step is worth a smaller micro-batch, down to half.
    keeps_whole = 2 * (fewer := windows_for(footprint.with_whole_gradient())) >= windows
    if keeps_whole and windows < own_windows:
        footprint, windows = footprint.with_whole_gradient(), fewer
    shards = hardware.shards(plan.parallel)
    fitted = dataclasses.replace(
        plan, micro_batch=windows, shards=shards, keeps_whole_gradient=keeps_whole
    )
    return fitted, footprint.at(windows)


def refit_micro_batch(plan: Plan, stored: Plan, hardware: Hardware, given: int | None) -> Plan:
    """The rounding of the gradient depends on the micro-batch, so it moves only for a reason."""
    own_windows = math.ceil(plan.batch_size / hardware.processes)
    setting = plan.precision, plan.device, hardware.shards(plan.parallel)
    known = {
        min(each, own_windows) for each in (stored.micro_batch, stored.failed_micro_batch) if each
    }
    candidates: tuple[int | None, ...]
    if plan.memory_budget != stored.memory_budget or (
        given is not None and min(given, own_windows) not in known
    ):
        candidates = (given,)
    elif setting != (stored.precision, stored.device, stored.shards):
        candidates = (stored.micro_batch, given)
    else:
        return dataclasses.replace(plan, micro_batch=stored.micro_batch)
    for candidate in candidates:
        fitted, needed = fit_to_memory(plan, hardware, candidate)
        if fitted is not None:
            if fitted.micro_batch < min(given or stored.micro_batch, own_windows):
                log.info("The micro-batch is now %d, to fit the memory.", fitted.micro_batch)
            return dataclasses.replace(fitted, failed_micro_batch=None)
    raise refuse_memory(plan, hardware, needed)


def with_smaller_passes(plan: Plan, windows: int, processes: int) -> Plan | None:
    """For a sharded run whose passes of this many windows did not fit. None if nothing would."""
    had_whole_gradient = plan.keeps_whole_gradient and plan.batch_size > windows * processes
    if plan.shards == 1 or not (windows > 1 or had_whole_gradient):
        return None
    return dataclasses.replace(
        plan,
        micro_batch=max(1, windows // 2),
        keeps_whole_gradient=False,
        failed_micro_batch=plan.failed_micro_batch or plan.micro_batch,
    )


def refuse_memory(plan: Plan, hardware: Hardware, needed: float) -> InputError:
    # The process's own size varies a little from one start to the next.
    least = f"{math.ceil(HEADROOM * needed / MIB) + 8}MiB"
    index = plan.index_bytes * (hardware.device.type == "cpu")
    remark = ""
    if index > needed / 10:
        remark = (
            f" The corpus index takes {format_bytes(index)} of that. --max-tokens makes it "
            "smaller, and --recall off has none."
        )
    if hardware.processes > hardware.shards(plan.parallel):
        remark += " With --parallel fsdp, each process would need less."
    if plan.memory_budget is None:
        return InputError(
            f"This run needs at least {least}, but only {format_bytes(ceiling(hardware.device))} "
            f"is free.{remark} Free some memory, or lower --d-model, --window or --micro-batch."
        )
    return InputError(
        f"Nothing fits in a --memory-budget of {format_bytes(plan.memory_budget)}. "
        f"With these settings, the least that would do is --memory-budget {least}.{remark}"
    )


def make_plan(recipe: Recipe, cache: TokenCache, hardware: Hardware) -> Plan:
    sizes, reason = recipe.sizes(_distinct_tokens(recipe, cache))
    for size in sizes:
        plan = _plan_for(recipe, cache, size)
        hardware = hardware.suited_to(plan, plan.shape, plan.window)
        fitted, needed = fit_to_memory(plan, hardware, recipe.settings.micro_batch)
        if fitted is not None:
            _explain(fitted, cache, hardware, reason, needed)
            if plan.time is not None:
                _explain_time(fitted, recipe, cache, size)
            return fitted
        reason = "a larger one would not fit in memory"
    raise refuse_memory(plan, hardware, needed)


def _distinct_tokens(recipe: Recipe, cache: TokenCache) -> float:
    """Copies and twins add none, except that `--epochs` counts passes over all the text."""
    return len(cache.train) * (1 if recipe.settings.epochs else cache.distinct_share)


def _plan_for(recipe: Recipe, cache: TokenCache, size: Size) -> Plan:
    settings, tokenizer, length = recipe.settings, cache.tokenizer, len(cache.train)
    given, optimizer = settings.given(), settings.optimizer or "muon"
    assert tokenizer.start_token is not None
    shape = recipe.shape(size, tokenizer.vocab_size, tokenizer.start_token)

    window = recipe.window(shape.d_model)
    windows, distinct = math.ceil(length / window), _distinct_tokens(recipe, cache)
    tokens = recipe.tokens(size, tokenizer.vocab_size, distinct)
    batch_size = settings.batch_size or min(windows, recipe.batch_size(tokens, window, distinct))
    samples = None if settings.epochs is None else math.ceil(settings.epochs * windows)
    steps = (
        math.ceil(samples / batch_size) if samples else _steps(recipe, tokens, batch_size * window)
    )
    if settings.warmup is not None and settings.warmup >= steps and settings.schedule != "constant":
        raise InputError(
            f"--warmup {settings.warmup} is not within the run's {steps} steps. Lower it."
        )
    epochs = steps * batch_size / windows / cache.distinct_share

    lr, adamw_lr = recipe.rates(size, optimizer, steps, batch_size * window)
    dynamics = recipe.dynamics(optimizer, steps, lr)
    steps_in_an_epoch = steps / epochs
    most_steps = max(steps, recipe.most_timed_steps(steps_in_an_epoch))
    # A lower --lr must not leave the embedding to forget as fast, while it learns more slowly.
    rate = max(adamw_lr, recipe.usual_rates(size, optimizer, steps, batch_size * window)[1])
    embedding_decay = recipe.embedding_decay(rate, steps_in_an_epoch) * (optimizer == "muon")
    sampled = recipe.validation_windows(steps, batch_size)
    cut_to, cost = _validation_cost(recipe, len(cache.val), sampled and sampled * window, tokens)
    affordable_every = math.ceil(_STEPS_PER_STEP_OF_EVALUATION * (cost / (batch_size * window)))
    return Plan(
        shape=shape,
        parameters=recipe.architecture.count_parameters(shape),
        data=cache.digest,
        indexed_tokens=min(length, spec.most_indexed) if (spec := recipe.recall_spec) else 0,
        echo_tokens=recipe.echo_tokens,
        echo_one_in=max(1, _TOKENS_FOR_AN_ECHO // window),
        stages=(Stage(0.0, float(steps)),),
        steps=None if settings.time else steps,
        samples=samples,
        most_steps=most_steps if settings.time else None,
        window=window,
        batch_size=batch_size,
        micro_batch=settings.micro_batch or batch_size,
        dropout=given.get("dropout", recipe.dropout(epochs, recipe.weights(size) / distinct)),
        stray_share=recipe.stray_share(epochs, distinct / tokenizer.vocab_size),
        optimizer=optimizer,
        lr=lr,
        adamw_lr=adamw_lr,
        momentum=dynamics.momentum,
        betas=dynamics.betas,
        decay_share=dynamics.decay_share,
        weight_decay=given.get("weight_decay", dynamics.weight_decay),
        adamw_weight_decay=given.get("weight_decay", max(dynamics.weight_decay, embedding_decay)),
        warmup=given.get("warmup", min(steps // 4, max(10, min(500, steps // 50)))),
        eval_every=settings.eval_every or max(affordable_every, recipe.eval_every(steps, epochs)),
        stops_if_overfit=recipe.may_overfit(epochs) and not (settings.steps or settings.epochs),
        validation_windows=sampled,
        validation_tokens=cut_to,
        **{name: given[name] for name in _TAKEN_AS_GIVEN if name in given},
    )


def _steps(recipe: Recipe, tokens: float, tokens_per_step: int) -> int:
    settings = recipe.settings
    if settings.time is not None:
        return max(20, 2 * (settings.warmup or 0), round(tokens / tokens_per_step))
    return settings.steps or recipe.default_steps(tokens, tokens_per_step)


def _validation_cost(
    recipe: Recipe, length: int, sampled: int | None, training_tokens: float
) -> tuple[int | None, float]:
    """The tokens that `--time` cuts an evaluation to, if any, and its cost in training tokens."""
    passes = 2 if recipe.recall == "corpus" else 1  # With the corpus, and without.
    token_cost = recipe.architecture.scoring_cost * passes
    between = training_tokens / _FEWEST_TIMED_EVALUATIONS
    room = int(between / _STEPS_PER_STEP_OF_EVALUATION / token_cost)
    fitting = max(_FEWEST_VALIDATION_TOKENS, room)
    if recipe.settings.time is not None and sampled is None and fitting < length:
        return fitting, token_cost * fitting
    return None, token_cost * min(length, sampled or length)


def _explain_time(plan: Plan, recipe: Recipe, cache: TokenCache, size: Size) -> None:
    if plan.validation_tokens is not None:
        log.info(
            f"Validating on {plan.validation_tokens:,} of the {len(cache.val):,} tokens, which is "
            "what --time has room for."
        )
    step_tokens = plan.batch_size * plan.window
    scored = plan.validation_tokens or len(cache.val)
    if plan.validation_windows is not None:
        scored = min(scored, plan.validation_windows * plan.window)
    least = step_tokens + 2 * recipe.architecture.scoring_cost * scored
    if recipe.tokens(size, cache.tokenizer.vocab_size, len(cache.train)) < least:
        log.warning(
            f"What is left of the {plan.time:g} s is too little for a step and an evaluation of "
            "this model, so --time will not be kept. Allow more time, or choose a smaller model."
        )


def _explain(plan: Plan, cache: TokenCache, hardware: Hardware, reason: str, memory: float) -> None:
    steps = plan.stages[0].end
    epochs = (plan.samples or steps * plan.batch_size) / math.ceil(len(cache.train) / plan.window)
    length = f"{steps:,.0f} steps"
    if plan.time is not None:
        length = f"{'at most ' * (steps == plan.most_steps)}{plan.time:g} s, about {length}"
    processes = hardware.processes
    log.info(f"Model:  {plan.network_label}, {plan.parameters:,} parameters ({reason})")
    if plan.recall != "off":
        reach = "the document and the corpus" if plan.recall == "corpus" else "the document"
        log.info(f"Recall: {reach}")
    log.info(
        f"Plan:   {length} of {plan.batch_size}×{plan.window} tokens, {epochs:.3g} epochs; "
        f"{plan.optimizer} at {plan.lr:.2g}, dropout {plan.dropout:g}"
    )
    log.info(
        f"Device: {f'{processes} × ' if processes > 1 else ''}{hardware.device.type}"
        f"{f' ({plan.parallel})' * (processes > 1)}, {hardware.precision}, "
        f"{plan.micro_batch} window{'s' * (plan.micro_batch > 1)} at a time, "
        f"about {format_bytes(memory)} at the peak"
    )
    if not plan.keeps_whole_gradient and plan.batch_size > plan.micro_batch * processes:
        log.info("Gradients are exchanged after every pass, since a whole one would not fit.")
