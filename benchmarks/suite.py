"""Measures every figure in docs/performance.md, and writes its tables. Use an idle machine.

Each part makes one table, in a process of its own. The page is saved after each.
"""

import argparse
import compileall
import pkgutil
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import cyclopts

import fastweight
from benchmarks import corpora, page
from benchmarks.bench import Bench
from benchmarks.commands import in_new_process

QUICK_PAGE = Path("runs/quick-performance.md")
# Each part's function, and its budget in seconds on two cores. A run that several parts share
# counts for the first of them.
PARTS = {
    "time": ("quality:time_to_a_good_model", 215),
    "lengths": ("quality:lengths", 1300),
    "compressors": ("compressors:measure", 250),
    "completion": ("completion:measure", 80),
    "stutter": ("small_corpora:measure", 240),
    "suggestions": ("suggestions:measure", 210),
    "base": ("pretrained_base:measure", 270),
    "base-passes": ("base_typing:passes", 20),
    "base-suggestions": ("base_suggestions:measure", 2400),
    "base-typing": ("base_typing:measure", 550),
    "latency": ("serving:measure", 70),
    "workspace": ("workspace:measure", 700),
    "alarms": ("logs:alarms", 120),
    "ranking": ("logs:ranking", 40),
    "piping": ("log_pipe:measure", 180),
    "mixers": ("quality:mixers", 240),
    "peak": ("peak:measure", 65),
    "costs": ("costs:measure", 60),
    "axiom": ("axiom:measure", 50),
}


def hardware() -> str:
    import torch

    name = torch.cpu.get_capabilities()["cpu_name"]
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {instructions}, threads: {torch.get_num_threads()}"


def measure(part: str, bench: Bench) -> page.Table:
    return pkgutil.resolve_name(f"benchmarks.{PARTS[part][0]}")(bench)


def lay_out(options: argparse.Namespace, work: Path) -> Bench:
    more_code = []
    for number, argument in enumerate(options.code):
        folder, _, suffixes = argument.rpartition(":")
        more_code.append(corpora.code_base(Path(folder), suffixes.split(","), work / str(number)))
    return Bench(
        plays=corpora.prose("Plays", options.corpora / "shakespeare"),
        novel=corpora.prose("Novel", options.corpora / "war-and-peace"),
        library=corpora.standard_library(work / "library", is_thinned=options.quick),
        cyclopts=corpora.code_base(Path(cyclopts.__file__).parent, [".py"], work / "cyclopts"),
        more_code=more_code,
        logs=options.corpora / "logs",
        bgl=options.corpora / "bgl" / "BGL_2k.log",
        gguf=options.gguf,
        work=work,
        is_quick=options.quick,
    )


def missing(bench: Bench, parts: list[str]) -> Iterator[str]:
    """What would otherwise fail only after minutes."""
    users = [
        (bench.plays.train, {"time", "lengths", "compressors", "completion", "mixers"}),
        (bench.plays.held_out, {"time", "lengths", "compressors", "completion", "mixers"}),
        (bench.novel.train, {"compressors", "completion", "stutter"}),
        (bench.novel.held_out, {"compressors", "completion", "stutter"}),
        (bench.logs, {"alarms", "piping"}),
        (bench.bgl, {"ranking"}),
    ]
    yield from (str(path) for path, own in users if own.intersection(parts) and not path.exists())
    for code in bench.more_code:
        if not (code.train.exists() and code.held_out.exists()):
            yield f"enough files in --code '{code.name}', which takes FOLDER:.SUFFIX"
    if "compressors" in parts and not shutil.which("zpaq"):
        yield "the program zpaq"
    if "compressors" in parts and not find_spec("pyppmd"):
        yield "the Python package pyppmd"
    if bench.gguf and not (bench.gguf.is_file() and shutil.which("llama-server")):
        yield f"{bench.gguf}, and the program llama-server"
    if "alarms" in parts and not find_spec("drain3"):
        yield "the Python package drain3"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("corpora", type=Path, help="the folder that the page describes")
    parser.add_argument(
        "--code",
        action="append",
        default=[],
        metavar="FOLDER:.SUFFIX[,.SUFFIX]",
        help="another code base for the suggestions; the budget allows for one",
    )
    parser.add_argument(
        "--gguf", type=Path, help="SmolLM2-135M as Q8_0, for the program llama-server"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=list(PARTS),
        metavar="PART",
        help=", ".join(PARTS),
    )
    parser.add_argument(
        "--quick", action="store_true", help=f"try each part for a moment, and write {QUICK_PAGE}"
    )
    return parser.parse_args()


def main() -> None:
    options, target, failed = parse_options(), page.PAGE, []
    began = time.monotonic()
    if options.quick:
        QUICK_PAGE.parent.mkdir(exist_ok=True)
        target = shutil.copyfile(page.PAGE, QUICK_PAGE)
    # Where Python may not write bytecode, compiling would count in each timed command.
    compileall.compile_dir(Path(fastweight.__file__).parent, quiet=1)
    # No run outlives the command, so no figure can come from a model of older code.
    with tempfile.TemporaryDirectory() as work:
        bench = lay_out(options, Path(work))
        if lacking := list(missing(bench, options.only)):
            sys.exit(f"Missing: {'; '.join(lacking)}. See {page.PAGE}.")
        machine = in_new_process(hardware)
        print(machine, flush=True)
        for part in options.only:
            started = time.monotonic()
            try:
                table = page.markdown(in_new_process(measure, part, bench))
                print(f"\n{table}")
                page.write(target, part, f"{table}\n\n*{machine}*")
            except Exception:
                traceback.print_exc()
                failed.append(part)
            seconds = time.monotonic() - started
            print(f"{part}: {seconds:.0f} s, with a budget of {PARTS[part][1]} s", flush=True)
    print(f"\n{(time.monotonic() - began) / 60:.1f} minutes in all. The tables are in {target}.")
    if failed:
        sys.exit(
            f"Some parts failed, and left their tables as they were: --only {' '.join(failed)}"
        )
