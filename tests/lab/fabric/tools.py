"""What the lab needs of this machine, and the C programs that it builds."""

import functools
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

PROGRAMS = ("cc", "ib_acme", "ibacm", "ibsim", "ip", "nsenter", "opensm", "saquery", "smpquery", "unshare")
HEADERS = ("infiniband/umad.h", "infiniband/verbs.h")
PYVERBS = Path("/usr/lib/python3/dist-packages/pyverbs")

_building = threading.Lock()


def umad2sim() -> list[Path]:
    return list(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"))


def why_unavailable() -> str | None:
    if os.geteuid() != 0:
        return "the lab needs root, to make its namespaces"
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    missing += [header for header in HEADERS if not Path("/usr/include", header).exists()]
    missing += [name for name, found in (("libumad2sim", umad2sim()), ("pyverbs", PYVERBS.exists())) if not found]
    return f"the lab lacks {', '.join(missing)}; run make system-packages" if missing else None


@functools.cache
def _build_directory() -> tempfile.TemporaryDirectory[str]:
    directory = tempfile.TemporaryDirectory(prefix="lab-build-")
    os.chmod(directory.name, 0o755)  # unprivileged clients preload the adapter too
    return directory


def compiled(source: Path, *flags: str) -> Path:
    """Build a C file, once for each test run, however many threads ask."""
    with _building:
        return _compile(source, *flags)


@functools.cache
def _compile(source: Path, *flags: str) -> Path:
    target = Path(_build_directory().name, source.stem)
    subprocess.run(["cc", "-O2", "-o", target, source, *flags], check=True)
    return target


def preload_library(name: str) -> Path:
    source = Path(__file__).with_name(f"{name}.c")
    return compiled(source, "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing")
