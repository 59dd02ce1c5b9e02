"""Logs as they are really saved, through the command."""

import gzip
import json
import random
import re
import traceback

import pytest

from support.commands import fastweight, fastweight_json
from support.logs import (
    PEOPLE,
    alarms,
    joined,
    lines_of,
    record,
    said,
    scored,
    shop,
    trained_on,
    write,
)

ORDINARY = lines_of(shop, 40, seed=1)
WITH_INCIDENT = [*ORDINARY[:20], said("Meltdown"), *ORDINARY[20:]]
TEXT = joined(WITH_INCIDENT)
_LEVEL = re.compile("INFO|DEBUG|WARN|Meltdown")

SAVED = {
    "coloured levels": _LEVEL.sub("\x1b[32m\\g<0>\x1b[0m", TEXT),
    "coloured lines": joined(f"\x1b[1;38;5;208m{x}\x1b(B\x1b[m\x1b[K" for x in WITH_INCIDENT),
    "colours through rsyslog": _LEVEL.sub("#033[31m\\g<0>#033[0m", TEXT),
    "NULs first": "\0" * 4096 + TEXT,
    "megabytes of NULs": "\0" * 3_000_000 + TEXT,
    "NULs after a crash": TEXT.replace("\n", "\n" + "\0" * 301, 1) + "\0" * 512,
    "trailing spaces": TEXT.replace("\n", " \n"),
    "aligned columns": _LEVEL.sub(lambda found: found[0].ljust(9) + "\t", TEXT),
    "indented, with CRLF": joined(f"    {line}\t\r" for line in WITH_INCIDENT),
}
SAVED = {name: text.encode() for name, text in SAVED.items()}
SAVED |= {"UTF-16": TEXT.encode("utf-16"), "gzip": gzip.compress(SAVED["NULs first"])}


@pytest.mark.parametrize("name", SAVED)
def test_it_gives_what_the_clean_log_gives(run, tmp_path, name):
    def results(path):
        return [(x["above"], x["kind"], x["bits"]) for x in scored(run, path)]

    (tmp_path / "saved").write_bytes(SAVED[name])
    assert alarms(run, tmp_path / "saved") == [21]
    assert results(tmp_path / "saved") == results(write(tmp_path / "clean", WITH_INCIDENT))


def test_the_normal_log_may_be_untidy_too(tmp_path):
    untidy = [_LEVEL.sub("\x1b[32m\\g<0>\x1b[0m  ", line) + " " for line in lines_of(shop)]
    run = trained_on(tmp_path / "app.log.1", ["\0" * 999 + untidy[0], *untidy[1:]])
    assert alarms(run, write(tmp_path / "new.log", WITH_INCIDENT)) == [21]


def test_a_new_status_and_new_names(run, tmp_path):
    lines = [*ORDINARY, said("INFO web: GET /shop/cart 500 41 ms")]
    assert alarms(run, write(tmp_path / "new.log", lines)) == [41]

    def visit(rng, name=None):
        return said(
            f"gate[{rng.randrange(9999)}]: Unknown visitor {name or rng.choice(PEOPLE)} at 1.2.3.4"
        )

    gate, rng = trained_on(tmp_path / "gate.log", lines_of(visit)), random.Random(0)
    lines = [visit(rng, "kajo"), said("gate[1]: disk is full"), visit(rng, "nolivo foho")]
    assert alarms(gate, write(tmp_path / "new.log", lines)) == [2]


@pytest.fixture(scope="module")
def json_run(tmp_path_factory):
    return trained_on(tmp_path_factory.mktemp("json") / "good.jsonl", lines_of(record))


def odd_records():
    rng = random.Random(2)
    changes = ({}, {"message": "disk is full"}, {"user": "kajo"}, {"level": "error"})
    return [record(rng, **each) for each in (*changes, {"status": 503})]


@pytest.mark.parametrize("name", ["new.log", "new.jsonl", "new.json", "new.ndjson"])
def test_json_lines_under_any_name(json_run, tmp_path, name):
    assert alarms(json_run, write(tmp_path / name, odd_records())) == [2, 4, 5]
    spaced = [json.dumps(json.loads(line)) for line in odd_records()]
    assert alarms(json_run, write(tmp_path / name, spaced)) == [2, 4, 5]


def test_a_model_of_the_messages_alone_judges_the_messages(tmp_path):
    run = trained_on(tmp_path / "good.jsonl", lines_of(record), text_field="message")
    new = write(tmp_path / "new.jsonl", odd_records())
    assert alarms(run, new) == [2]
    quiet = write(tmp_path / "quiet.log", odd_records()[1:2])
    assert alarms(run, new, "--normal", quiet) == []
    by_field = scored(run, new, "--text-field", "message")
    assert [line["text"] for line in by_field if line["above"]] == ["disk is full"]


def test_a_secret_that_training_blanked_is_no_news(tmp_path):
    line = said("INFO db: connected to postgres://shop:{}@db/orders")
    run = trained_on(tmp_path / "good.log", [line.format("swordfish"), *ORDINARY])
    assert alarms(run, write(tmp_path / "new.log", [line.format("swordfish")])) == []


def python_trace(error):
    try:
        try:
            json.loads("{")
        except ValueError as cause:
            raise error from cause
    except Exception:
        return traceback.format_exc().splitlines()


JAVA = [
    "example.shop.PricingException: no tariff for this basket",
    *(f"\tat example.shop.{name}.Handler.run(Handler.java:{len(name)})" for name in PEOPLE),
    "Caused by: java.io.IOException: stream closed",
    "\tat java.base/sun.nio.ch.Net.poll(Native Method) ~[?:?]",
    "\t... 12 more",
]
TRACES = {
    "Java": JAVA,
    "Python": python_trace(KeyError("tariff")),
    "Node": [
        "TypeError: tariff is undefined",
        "    at price (/srv/shop/price.js:10:5)",
        "    at async Promise.all (index 0)",
        "    at /srv/shop/main.js:3:1",
    ],
    "Node with details": ["Error: boom", "    at /srv/b.js:3:4 {", "  code: 'EPIPE'", "}"],
    "a group of Python's": python_trace(ExceptionGroup("both", [KeyError(1), OSError(2)])),
    "Go": [
        "",
        "goroutine 1 [running]:",
        "main.(*Basket).price(0x0, {0x4b2, 0x3})",
        "\t/srv/shop/price.go:12 +0x1d",
        "main.main()",
        "\t/srv/shop/main.go:8 +0x18",
    ],
    "indented": ["    SELECT price", "    FROM tariffs", "    WHERE basket IS NULL"],
}


@pytest.mark.parametrize("name", TRACES)
def test_a_stack_trace_is_one_event(run, tmp_path, name):
    event = [said("ERROR orders: basket could not be priced"), *TRACES[name]]
    lines = [*ORDINARY[:3], *event, "Killed", "FATAL", *ORDINARY[3:], *event]
    path, after, again = write(tmp_path / "new.log", lines), 4 + len(event), 43 + len(event)
    assert alarms(run, path) == [4, after, after + 1, again]
    assert len({line["kind"] for line in scored(run, path)[3 : after - 1]}) == 1
    ranked = fastweight_json("score", run, path, "--log")["lines"]
    assert {x["number"]: x["count"] for x in ranked if x["above"]} == {4: 2, after: 1, after + 1: 1}
    assert len(fastweight("score", run, path, "--alerts").stdout.splitlines()) == 4


@pytest.mark.parametrize("name", ["Java", "Python", "Node with details"])
@pytest.mark.parametrize(
    "wrap",
    [
        "web-1  | {}".format,
        "Jan  2 10:00:00 host app[81]: {}".format,
        "2027-01-02T10:00:00.123456789Z stderr F {}".format,
        lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}, separators=(",", ":")),
    ],
)
def test_a_trace_is_one_event_inside_what_wraps_each_line(run, tmp_path, name, wrap):
    normal = write(tmp_path / "ok.log", map(wrap, ORDINARY))
    lines = [ORDINARY[0], *TRACES[name], "Killed"]
    first, last = alarms(run, write(tmp_path / "new.log", map(wrap, lines)), "--normal", normal)
    assert re.search("Error|Exception", lines[first - 1])
    assert last == len(lines)


def test_lines_that_only_look_like_parts_of_a_trace(run, tmp_path):
    lines = [
        said("INFO config: reloaded"),
        said("FATAL db: cannot start. Caused by: disk is full"),
        said("FATAL db: corrupt  at db.js:10"),
        "web-1  | Traceback (most recent call last):",
        "db-1   |   FATAL: could not write block",
    ]
    assert alarms(run, write(tmp_path / "new.log", lines)) == [1, 2, 3, 5]


def test_a_new_exception_is_news_under_a_line_that_is_not(run, tmp_path):
    usual, other = ([ORDINARY[0], *python_trace(x)] for x in (KeyError("a"), OSError("disk full")))
    path, normal = write(tmp_path / "new.log", usual + other), write(tmp_path / "ok.log", usual)
    assert alarms(run, path, "--normal", normal) == [len(usual + other)]
    usual[0] = other[0] = said("ERROR web: request failed")
    assert alarms(run, write(path, usual + other)) == [1, len(usual) + 1, len(usual + other)]


def test_a_line_without_end_is_cut_with_a_warning(run, tmp_path):
    path = write(tmp_path / "new.log", ["ab:" * 21_000 + "x " * 300_000, ORDINARY[0]])
    outcome = fastweight("score", run, path, "--log", "--jsonl")
    assert "Only the first 65,536 characters" in outcome.stderr
    lines = map(json.loads, outcome.stdout.splitlines())
    assert [(len(x["text"]), x["above"]) for x in lines] == [
        (4096, True),
        (len(ORDINARY[0]), False),
    ]
