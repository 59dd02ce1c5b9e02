"""`eval --typing` on the files that were held out from each code base."""

from benchmarks.bench import Bench
from benchmarks.commands import command
from benchmarks.page import Table


def measure(bench: Bench) -> Table:
    table = [["Code", "Shown", "Right", "Saved", "Lookup: right", "Lookup: saved"]]
    typing = ("--typing", "--cursors", bench.scaled(1000, 10))
    for corpus in (bench.library, bench.cyclopts, *bench.more_code):
        result = command("eval", bench.train(corpus).run, corpus.held_out, *typing)
        model, lookup = result["model"], result["line_lookup"]
        shares = (model["shown"], model["right"], model["saved"], lookup["right"], lookup["saved"])
        table.append([corpus.name, *(f"{share:.0%}" for share in shares)])
    return table
