"""Builds acmd's source packages, and from them the .deb and the .rpm. It prints the name of each file that it makes.

All that needs PyPI is done here, and goes into the sources as prebuilt/: the libraries' wheels, the man pages and the
shell completion. A source package therefore builds with no network.
"""

import argparse
import email.utils
import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
VERSION = runpy.run_path(str(PROJECT / "acmd/__init__.py"))["__version__"]
SOURCE_FOLDERS = (".ci", "acmd", "conf", "docs", "systemd", "tests")
SOURCE_FILES = ("CHANGELOG.md", "Makefile", "README.md", "pyproject.toml")
MAINTAINER = "acmd maintainers <acmd@localhost>"


def run(*command: str | Path, cwd: Path) -> None:
    """Runs a build tool, and shows its output only if it fails."""
    done = subprocess.run(command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"{done.stdout}{command[0]} failed with status {done.returncode}")


def fetch_wheels() -> Path:
    """Returns the folder with the wheels of bundle.txt, which are downloaded once for each version of that list."""
    bundle = HERE / "bundle.txt"
    wheels = PROJECT / "build/wheels" / hashlib.sha256(bundle.read_bytes()).hexdigest()[:12]
    if not (wheels / "complete").exists():
        options = ["--no-deps", "--require-hashes", "--only-binary=:all:"]
        run(sys.executable, "-m", "pip", "download", *options, "-r", bundle, "-d", wheels, cwd=PROJECT)
        (wheels / "complete").touch()
    return wheels


def render(template: Path, **values: str) -> str:
    """Fills in each @name@ of a template, from the values or else from the shell script of that name."""
    values.update(version=VERSION, maintainer=MAINTAINER)

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        return values[name] if name in values else render(HERE / f"{name}.sh", **values).rstrip()

    return re.sub(r"@(\w+)@", fill, template.read_text())


def pack_sources(archive: Path) -> Path:
    """Writes the archive of the sources, and returns the folder beside it from which it was made."""
    tree = archive.parent / f"acmd-{VERSION}"
    for name in SOURCE_FOLDERS:
        shutil.copytree(PROJECT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCE_FILES:
        shutil.copy(PROJECT / name, tree)
    shutil.copytree(fetch_wheels(), tree / "prebuilt/wheels", ignore=shutil.ignore_patterns("complete"))
    run(sys.executable, PROJECT / "docs/man/generate.py", tree / "prebuilt", cwd=PROJECT)
    run("tar", "--owner=0", "--group=0", "-czf", archive, tree.name, cwd=tree.parent)
    return tree


def build_deb(work: Path) -> list[Path]:
    tree = pack_sources(work / f"acmd_{VERSION}.orig.tar.gz")
    for file in shutil.copytree(HERE / "debian", tree / "debian").rglob("*"):
        if file.is_file():
            file.write_text(render(file, python="/usr/bin/python3", date=email.utils.formatdate(localtime=True)))
    run("dpkg-source", "--build", tree.name, cwd=work)
    run("make", "-f", "debian/rules", "binary", cwd=tree)
    return sorted(work.glob("acmd_*"))


def build_rpm(work: Path) -> list[Path]:
    pack_sources(work / f"acmd-{VERSION}.tar.gz")
    spec = render(HERE / "acmd.spec", python="/usr/libexec/acmd-python", date=time.strftime("%a %b %d %Y"))
    (work / "acmd.spec").write_text(spec)
    macros = {"_topdir": work, "_sourcedir": work, "_dbpath": work / "db"}
    definitions = [f"--define={name} {value}" for name, value in macros.items()]
    # The build machine need not be one whose packages rpm knows, so rpm cannot check what the build requires.
    run("rpmbuild", "-ba", "--nodeps", *definitions, "acmd.spec", cwd=work)
    return sorted(work.glob("*RPMS/**/*.rpm"))


FORMATS = {"deb": ("dpkg-source", build_deb), "rpm": ("rpmbuild", build_rpm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the directory to put the packages in")
    parser.add_argument("--format", choices=FORMATS, help="build only this one")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    os.umask(0o022)  # Everybody must be able to read the packages' directories.
    for name in [arguments.format] if arguments.format else FORMATS:
        tool, build = FORMATS[name]
        if not shutil.which(tool):
            sys.exit(f"cannot build the .{name}: {tool} is not installed; install it, or choose with --format")
        with tempfile.TemporaryDirectory() as work:
            for package in build(Path(work)):
                print(shutil.copy(package, arguments.output.resolve()))


if __name__ == "__main__":
    main()
