"""Which lines are of a normal kind. No model takes part in that."""

import calendar
import datetime
import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastweight._logs.fields import split_fields
from fastweight._logs.log_lines import Contents, add_lines
from fastweight._logs.new_kinds import MOST_KINDS, NewKinds
from fastweight._logs.normal import Normal
from fastweight._logs.places import Tally
from support.logs import PEOPLE, lines_of, record, said, shop, stamp


def learned(lines):
    add_lines(tally := Tally(), lines)
    return Normal([tally])


def news(normal, line):
    return normal.judge(split_fields(Contents(False).of(line)[1])).news


def new_among(normal, lines):
    return [line for line in lines if news(normal, line)]


def gibberish(rng):
    return "".join(rng.choices("bcdfghjklmpqstvwxz", k=8))


@pytest.mark.parametrize(
    ("usual", "ordinary", "odd"),
    [
        ("web: GET /cart {} 41 ms", [200], [500, 404]),
        ('10.0.0.1 - - "GET /cart HTTP/1.1" {} 5120 "-"', [200, 200, 304, 404], [502]),
        ('{{"path":"/cart","status":{},"took":3}}', [200, 201], [503, '"200 OK"']),
        (
            '"GET /cart HTTP/1.1" {} 5120',
            [200, 201, 204, 206, *range(301, 305), *range(400, 406)],
            [502],
        ),
        ("job exited, rc={}", [0, 1, 2], [137, -9]),
        ("query done, sqlcode={}", ["00000"], ["40P01"]),
        ("backup ended with {} skipped files", [0], [3]),
        ("disk check: {}", ["ok", "skipped"], ["degraded"]),
    ],
)
def test_a_new_value_where_there_were_few_is_news(usual, ordinary, odd):
    normal = learned(lines_of(lambda rng: f"{stamp(rng)} {usual.format(rng.choice(ordinary))}"))
    lines = [said(usual.format(value)) for value in (*ordinary, *odd)]
    assert new_among(normal, lines) == lines[len(ordinary) :]


def test_a_status_is_the_same_news_on_a_rare_page():
    normal = learned([said("GET /cart 200 3 ms")] * 50 + [said("POST /pay 200 3 ms")])
    assert (
        news(normal, said("POST /pay 502 3 ms")) == news(normal, said("GET /cart 502 1 ms")) != ()
    )


def test_an_accent_may_be_composed_or_not():
    assert not news(learned(["caf\xe9 open"]), "cafe\u0301 open")


def test_the_level_of_glog_counts():
    normal = learned(["I0303 10:00:00.123456 1 sync.go:12] synced"] * 50)
    lines = [f"{x}0404 11:00:00.654321 1 sync.go:13] synced" for x in "IEF"]
    assert new_among(normal, lines) == lines[1:]


def test_the_frames_in_a_record_do_not_count():
    def line(place, error):
        trace = f'Traceback (most recent call last):\n  File "a.py", line 1, in {place}\n{error}'
        return json.dumps({"exc": trace, "app": "shop"})

    lines = [line("pay", "KeyError"), line("price", "MemoryError")]
    assert new_among(learned([line("price", "KeyError")]), lines) == lines[1:]


def test_a_status_is_news_on_a_page_that_is_not():
    usual = '10.0.0.1 - - [04/Mar/2026:09:40:00 +0000] "GET /{}?id=7 HTTP/1.1" {} 512 "-"'
    normal = learned(lines_of(lambda rng: usual.format(gibberish(rng), 200)))
    lines = [usual.format("unseen/page", status) for status in (200, 500)]
    assert new_among(normal, lines) == lines[1:]


@pytest.mark.parametrize(
    ("usual", "ordinary"),
    [
        ("app[{}]: served", [812]),
        ("pid={} served", [7]),
        ("main.go:{}: served", [42]),
        ("Handler:{} - served", [42]),
        ("served in {} ms", [0, 1]),
        ("served by slot {}", [6, 7, 8, 9]),
        ("served for tenant {}", [31337]),
    ],
)
def test_processes_lines_measures_and_counters_are_no_codes(usual, ordinary):
    normal = learned(lines_of(lambda rng: said(usual.format(rng.choice(ordinary)))))
    assert not news(normal, said(usual.format(345)))


@pytest.mark.parametrize(
    ("usual", "strangers"),
    [
        ("gate[7]: Unknown visitor {} at 192.0.2.1", ["kajo", "liza poko", "Mary O'Neil", "u77"]),
        ("login accepted, user={}", ["zoë", "Mary Jane", "o'neil@mail.example"]),
        ("{} cron[81]: session opened", ["storage-b", "db.internal"]),
        ('{{"msg":"signed in","user":"{}","via":"web"}}', ["kajo", "Ada Byron"]),
    ],
)
def test_any_name_may_stand_where_there_were_many(usual, strangers):
    normal = learned(lines_of(lambda rng: said(usual.format(rng.choice(PEOPLE)))))
    assert not new_among(normal, [said(usual.format(name)) for name in strangers])
    odd = [said(usual.format(words)) for words in ("FAILED", "ada forced", "one two three four")]
    assert new_among(normal, odd) == odd


def test_names_of_two_words_and_hosts_in_place_of_addresses():
    usual = "call from {} via {} ended"
    people = [f"{a.title()} {b.title()}son" for a, b in zip(PEOPLE, PEOPLE[::-1], strict=True)]
    normal = learned(lines_of(lambda rng: usual.format(rng.choice(people), "10.0.0.1")))
    assert not news(normal, usual.format("Kim Lee", "relay.example.org"))
    assert news(normal, usual.format("Kim Lee", "nowhere"))


@pytest.mark.parametrize("key", ["msg", "event", "log.level"])
def test_many_messages_do_not_make_the_next_one_normal(key):
    normal = learned(lines_of(lambda rng: json.dumps({key: rng.choice(PEOPLE), "app": "shop"})))
    assert news(normal, json.dumps({key: "disk_full", "app": "shop"}))


MONTHS = {
    "en": (list(calendar.month_abbr), list(calendar.day_abbr)),
    "de": (",Jan,Feb,Mär,Apr,Mai,Jun,Jul,Aug,Sep,Okt,Nov,Dez", "Mo,Di,Mi,Do,Fr,Sa,So"),
    "fr": (",janv.,févr.,mars,avr.,mai,juin,juil.,août,sept.,oct.,nov.,déc.", "lun.," * 6 + "dim."),
    "ru": (",янв,фев,мар,апр,мая,июн,июл,авг,сен,окт,ноя,дек", "Пн,Вт,Ср,Чт,Пт,Сб,Вс"),  # noqa: RUF001
}


@pytest.mark.parametrize("language", MONTHS)
@pytest.mark.parametrize(
    "layout",
    [
        "{month} {0.day:2} {0:%T}",
        "[{weekday} {month} {0:%d %T %Y}]",
        "{weekday}, {0:%d} {month} {0:%Y %T} {zone}",
        "{0.day}. {month} {0:%Y, %H:%M}",
        "{month} {0.day}, {0:%Y %I:%M:%S %p}",
        "[{0:%d}/{month}/{0:%Y:%T} +0100]",
        "{0:%Y-%m-%d %T},{0.day:03} {zone}",
        "{0.year}年{0.month}月{0.day}日 {0:%H}时{0:%M}分",
    ],
)
def test_a_new_month_is_no_news(language, layout):
    months, weekdays = (x.split(",") if isinstance(x, str) else x for x in MONTHS[language])

    def line(moment, message):
        names = {"month": months[moment.month], "weekday": weekdays[moment.weekday()]}
        zone = "CEST" if 3 < moment.month < 11 else "CET"
        return f"{layout.format(moment, zone=zone, **names)} {message}"

    start, hours = datetime.datetime(2026, 3, 4, 8), datetime.timedelta(hours=1)
    normal = learned([line(start, "INFO served")] * 50)
    later = [start + 701 * step * hours for step in range(14)]
    assert not new_among(normal, [line(moment, "INFO served") for moment in later])
    assert all(news(normal, line(moment, "ERROR served")) for moment in later)


@pytest.mark.parametrize("encode", [str, lambda text: json.dumps({"text": text})])
@pytest.mark.parametrize(
    ("usual", "names", "stranger", "odd"),
    [
        (
            "用户{}已登录节点{}",
            ["张伟", "王芳", "李娜", "赵敏", "刘洋", "陈静", "杨勇", "黄磊", "周杰"],
            "孙丽华",
            "节点7已经宕机",
        ),
        (
            "{}さんが端末{}に入りました",
            ["山田", "佐藤", "高橋", "田中", "伊藤", "渡辺", "中村", "小林", "加藤"],
            "鈴木",
            "容量不足",
        ),
        ("Вход: {} на узле {}", [f"{x}ина" for x in "ДЗИЛНПРФЧШ"], "Глеб", "Диск заполнен"),
        ("उपयोगकर्ता {} सत्र {}", [f"{x}मा" for x in "कखगचजटतदनप"], "सीता", "डिस्क भरी है"),
    ],
)
def test_other_languages(encode, usual, names, stranger, odd):
    normal = learned(lines_of(lambda x: encode(usual.format(x.choice(names), x.randrange(999)))))
    assert new_among(normal, map(encode, [usual.format(stranger, 77777), odd])) == [encode(odd)]


@given(st.lists(st.text(string.printable + "é月用\x1b", max_size=40), min_size=1, max_size=30))
def test_every_line_that_was_learned_is_normal(lines):
    tally = Tally()
    for line in lines * 20:
        tally.add(split_fields(Contents(False).of(line)[1]))
    assert not new_among(Normal([tally]), lines)


@pytest.mark.parametrize("make", [shop, record])
def test_more_of_the_same_log_is_normal(make):
    assert not new_among(learned(lines_of(make)), lines_of(make, 1000, seed=1))


def kinds_of(normal, lines):
    kinds = NewKinds()
    return [kinds.find(news(normal, line), normal.vocabulary).name for line in lines]


def test_a_new_kind_is_one_whatever_its_other_fields_and_names():
    normal = learned(lines_of(record))
    assert len(set(kinds_of(normal, lines_of(lambda rng: record(rng, message="disk full"))))) == 1
    assert set(kinds_of(normal, lines_of(lambda rng: record(rng, status=500)))) == {"status 500"}
    refused = lines_of(lambda x: said(f"ERROR pay: no card for {gibberish(x)} in {gibberish(x)}"))
    assert len(set(kinds_of(normal, refused))) == 1


def test_different_news_stay_apart():
    messages = ["Killed", "FATAL", "Aborted", "disk full", "disk slow", "disk gone"]
    messages += [f"ERROR ledger: nightly replica sync {x}" for x in ("stalled", "failed")]
    messages += [f"INFO web: GET /shop/cart {status} 3 ms" for status in (500, 502)]
    messages += [f"WARN raid: the array on this host is {x}" for x in ("rebuilding", "degraded")]
    messages += [f"WARN http: the call to billing returned {x}" for x in (404, 500)]
    assert len(set(kinds_of(learned(lines_of(shop)), map(said, messages)))) == len(messages)


def test_a_scan_of_pages_becomes_one_kind():
    scan = lines_of(lambda rng: said(f"INFO web: GET /{gibberish(rng)} 200 3 ms"))
    assert len(set(kinds_of(learned(lines_of(shop)), scan))) == 20


def test_a_code_that_turns_out_to_vary_becomes_one_kind():
    lines = lines_of(lambda rng: record(rng, status=rng.randrange(1000, 9999)))
    assert len(set(kinds_of(learned(lines_of(record)), lines))) == 20


def test_free_text_after_one_start_becomes_one_kind():
    def line(rng):
        return said("ERROR mail: cannot deliver " + f"{gibberish(rng)} " * rng.randrange(3, 9))

    assert len(set(kinds_of(learned(lines_of(shop)), lines_of(line)))) == 20


def test_only_so_many_kinds_are_remembered():
    kinds = NewKinds()
    found = [kinds.find((f"error{n}",), ()) for n in range(MOST_KINDS + 1)]
    assert kinds.find(found[1].news, ()) is found[1]
    assert kinds.find(found[0].news, ()) is not found[0]
