"""`eval --typing` on the files that were held out from each code base."""

from benchmarks.bench import Bench
from benchmarks.commands import command
from benchmarks.page import Table


def measure(bench: Bench) -> Table:
    table = [["Code", "Loss", "Shown", "Right", "Saved", "Lookup: right", "Lookup: saved"]]
    typing = ("--typing", "--cursors", bench.scaled(1000, 10))
    for corpus in (bench.library, bench.cyclopts, *bench.more_code):
        run = bench.train(corpus).run
        result = command("eval", run, corpus.held_out, *typing)
        model, lookup = result["model"], result["line_lookup"]
        shares = (model["shown"], model["right"], model["saved"], lookup["right"], lookup["saved"])
        loss = command("eval", run, corpus.held_out)["nats_per_byte"]
        table.append([corpus.name, f"{loss:.3f}", *(f"{share:.1%}" for share in shares)])
    return table
