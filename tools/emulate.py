"""Builds the kernels for another system, and runs their tests under its emulator, on x86 Linux.

Further arguments go to pytest, in place of the usual tests.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
EMULATION = ROOT / "tools" / "emulation"
# Those that hold a kernel against its reference. The others are about tracing and bad arguments.
OPERATIONS = (
    *("add_norm", "axiom_rule", "convolution", "decode", "delta_mixer", "delta_rule", "head"),
    *("linear", "mlp", "muon_step", "newton_schulz", "recall", "stack_loss", "ttt_rule"),
)
TESTS = [
    *(f"tests/ops/test_{name}.py" for name in OPERATIONS),
    "tests/ops/test_thread_pool.py",
    "tests/recall/test_changing_index.py",
    "tests/pretrained/test_quantised_base.py",
    "tests/model/test_kernel_check.py",
]
ARM_COMPILER, WINDOWS_COMPILER = "aarch64-linux-gnu-g++", "x86_64-w64-mingw32-g++-posix"
WINDOWS_PACKAGES = (
    *("colorama", "hypothesis", "jinja2", "networkx", "platformdirs", "pytest", "sympy"),
    "transformers",
)
PROGRAMS = {
    "arm": ("cmake", ARM_COMPILER, "qemu-aarch64"),
    "windows": ("cmake", WINDOWS_COMPILER, "wine", "micromamba"),
}


def run(*command: object, **environment: str) -> None:
    # Through a pipe, since Python under Wine cannot write to a file that it inherits.
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    arguments = list(map(str, command))
    with subprocess.Popen(arguments, cwd=ROOT, env=os.environ | environment, **pipes) as process:
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    if process.returncode:
        sys.exit(process.returncode)


def build_kernels(folder: Path, system: str, compiler: str) -> None:
    settings = {"SYSTEM_NAME": system, "CXX_COMPILER": compiler, "BUILD_TYPE": "Release"}
    run("cmake", "-B", folder, *(f"-DCMAKE_{name}={value}" for name, value in settings.items()))
    run("cmake", "--build", folder, "--parallel", os.cpu_count())


def test_on_arm(folder: Path, tests: list[str]) -> None:
    build_kernels(folder, "Linux", ARM_COMPILER)
    worker = folder / "worker"
    run(ARM_COMPILER, "-O2", "-rdynamic", EMULATION / "arm_worker.cpp", "-o", worker)
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    command = shlex.join([*qemu, str(worker), str(folder / "kernels-generic.so")])
    environment = {"FASTWEIGHT_ARM_WORKER": command, "PYTHONPATH": str(EMULATION)}
    # Those tests limit or watch their own process, which is not the worker's.
    plugin = ("-p", "arm_kernels", "-k", "not failed_allocation and not thread_pool")
    run(sys.executable, "-m", "pytest", *plugin, *tests, **environment)


def test_on_windows(folder: Path, tests: list[str]) -> None:
    """With Windows' own Python and torch, so that loading the kernels and their threads counts."""
    python = folder / "python"
    packages = python / "Lib" / "site-packages"
    wine = {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # Wine's own lack functions that NumPy calls, and crash on torch's exceptions.
        "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
        "KMP_AFFINITY": "disabled",  # It would call a function that Wine lacks.
        "PYTHONDONTWRITEBYTECODE": "",
    }
    if not (packages / "torch").exists():
        platform = ("--platform", "win-64", "--channel", "conda-forge")
        run("micromamba", "create", "--yes", "--prefix", python, *platform, "python=3.11")
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        wheels = ("--platform", "win_amd64", "--python-version", "3.11", "--only-binary", ":all:")
        target = ("--constraint", "constraints.txt", "--no-compile", "--target", packages)
        install = (sys.executable, "-m", "pip", "install", "--quiet", *wheels, *target)
        own = [name for name in project["dependencies"] if not name.startswith("torch")]
        run(*install, *own, *WINDOWS_PACKAGES)
        run(*install, "--no-deps", "torch")  # pip would add what it needs on Linux, which is CUDA.
        run("wine", "winecfg", "-v", "win10", **wine)
    # Wheels written in Rust need this library, which Wine 8 lacks.
    shim = ("-shared", "-nostdlib", "-Wl,--entry=0", EMULATION / "bcryptprimitives.def")
    run(WINDOWS_COMPILER, *shim, "-o", python / "bcryptprimitives.dll")
    build_kernels(folder / "kernels", "Windows", WINDOWS_COMPILER)
    shutil.rmtree(packages / "fastweight", ignore_errors=True)
    shutil.copytree(ROOT / "src" / "fastweight", packages / "fastweight")
    run("cmake", "--install", folder / "kernels", "--prefix", packages)
    run("wine", python / "python.exe", "-m", "pytest", *tests, **wine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=PROGRAMS)
    options, tests = parser.parse_known_args()
    if lacking := [name for name in PROGRAMS[options.system] if not shutil.which(name)]:
        sys.exit(f"Missing: {', '.join(lacking)}. See docs/development.md.")
    test = test_on_arm if options.system == "arm" else test_on_windows
    test(ROOT / "build" / options.system, tests or TESTS)


if __name__ == "__main__":
    main()
