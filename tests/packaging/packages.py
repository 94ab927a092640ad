"""The packages, built once for all the tests that use them."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
UNITS = PROJECT / "systemd"
MANUAL = sorted(file for file in (PROJECT / "docs").rglob("*.*") if file.suffix not in (".py", ".pyc"))


def in_manual(pattern: str) -> str:
    """The one text that matches, on whichever page of the manual it stands. `^` and `$` match at each line."""
    pages = (file.read_text() for file in MANUAL if file.suffix == ".md")
    found = {match[0].strip() for page in pages for match in re.finditer(pattern, page, re.MULTILINE)}
    assert len(found) == 1, f"the manual should have one text that matches {pattern}, and has {found}"
    return found.pop()


def require(*commands: str) -> None:
    if missing := [command for command in commands if not shutil.which(command)]:
        pytest.skip(f"{', '.join(missing)} not found; run make system-packages")


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


@functools.cache
def built(kind: str, directory: Path) -> Path:
    """Returns the binary package. The files of its source package lie beside it."""
    tool, suffix = {"deb": ("dpkg-source", "_all.deb"), "rpm": ("rpmbuild", ".noarch.rpm")}[kind]
    require(tool)
    made = output_of(sys.executable, UNITS / "packaging/build.py", "--format", kind, directory).splitlines()
    (package,) = (Path(file) for file in made if file.endswith(suffix))
    return package


def unpack_deb(package: Path, root: Path) -> Path:
    """The package's files and its DEBIAN directory, with the bytecode that installing it would make."""
    output_of("dpkg-deb", "--raw-extract", package, root)
    output_of("/usr/bin/python3", "-m", "compileall", "-q", "-s", root, "-p", "/", root / "usr/lib/acmd")
    return root
