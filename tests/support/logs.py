"""Made-up logs, and models that take them as normal."""

import json
import random

import fastweight as api
from support.commands import fastweight

PEOPLE = ["ada", "bram", "cleo", "dara", "emil", "fay", "gus", "hana", "ivo", "june"]


def stamp(rng):
    return f"2026-03-04T{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}Z"


def said(message):
    return f"2027-01-02T10:00:00Z {message}"


def shop(rng):
    number, page = rng.randrange(3, 900), rng.choice(["items", "cart", "help"])
    messages = [
        f"INFO orders: basket {rng.randrange(1000, 9999)} paid in {number} ms",
        f"INFO web: GET /shop/{page} 200 {number} ms",
        f"DEBUG cache: dropped {number} entries",
        f"WARN pool: query waited {number} ms",
    ]
    return f"{stamp(rng)} {rng.choice(messages)}"


def record(rng, **changes):
    fields = {
        "level": "info",
        "ts": stamp(rng),
        "message": rng.choice(["page served", "cache warmed", "basket saved"]),
        "method": rng.choice(["GET", "POST"]),
        "user": rng.choice(PEOPLE),
        "status": 200,
        "took_ms": rng.randrange(300),
        "trace": f"{rng.getrandbits(64):016x}",
    }
    return json.dumps(fields | changes, separators=(",", ":"))


def lines_of(make, count=400, seed=0):
    rng = random.Random(seed)
    return [make(rng) for _ in range(count)]


def joined(lines):
    return "".join(f"{line}\n" for line in lines)


def write(path, lines):
    path.write_text(joined(lines), encoding="utf-8")
    return path


def trained_on(path, lines, steps=2, **settings):
    run = path.with_name(f"{path.name}-run")
    return api.train(write(path, lines), run, steps=steps, d_model=32, layers=1, **settings).run


def scored(run, path, *flags):
    """What the README's command says of each line."""
    outcome = fastweight("score", run, path, "--log", "--jsonl", "--fail-above", "p99", *flags)
    lines = list(map(json.loads, outcome.stdout.splitlines()))
    assert outcome.status == 3 * any(line["above"] for line in lines), outcome.stderr
    return lines


def alarms(run, path, *flags):
    return [line["number"] for line in scored(run, path, *flags) if line["above"]]
