"""Builds acmd's .deb and .rpm with dpkg-deb and rpmbuild. Neither holds anything under /etc, or needs pip."""

import argparse
import gzip
import hashlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
VERSION = runpy.run_path(str(PROJECT / "acmd/__init__.py"))["__version__"]
COMMANDS = {"usr/sbin/acmd": "acmd.main", "usr/sbin/acm-keeper": "acmd.keeper.main", "usr/bin/acmctl": "acmd.ctl.main"}
SCRIPT_PARTS = ("activate", "deactivate", "clean")


def fetch_wheels() -> Path:
    """The wheels of bundle.txt, downloaded once for each version of that list."""
    bundle = HERE / "bundle.txt"
    wheels = PROJECT / "build/wheels" / hashlib.sha256(bundle.read_bytes()).hexdigest()[:12]
    if not (wheels / "complete").exists():
        options = ["--quiet", "--no-deps", "--require-hashes", "--only-binary=:all:"]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-r", bundle, "-d", wheels], check=True)
        (wheels / "complete").touch()
    return wheels


def install(target: Path, content: bytes, mode: int = 0o644) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)
    target.chmod(mode)


def install_tree(source: Path, pattern: str, target: Path) -> None:
    for file in source.glob(pattern):
        if file.is_file():
            install(target / file.relative_to(source), file.read_bytes())


def render(template: str, **values: str) -> bytes:
    """Fills in each @name@ of a template, from the values or from the script part of that name."""

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        return render(f"{name}.sh", **values).decode().rstrip() if name in SCRIPT_PARTS else values[name]

    return re.sub(r"@(\w+)@", fill, (HERE / template).read_text()).encode()


def stage_program(root: Path, python: str) -> None:
    library = root / "usr/lib/acmd"
    install_tree(PROJECT / "acmd", "**/*.py", library / "acmd")
    for wheel in fetch_wheels().glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                if not member.is_dir() and "/_tests/" not in member.filename:
                    install(library / member.filename, archive.read(member))
    for command, module in COMMANDS.items():
        install(root / command, render("launcher.in", python=python, module=module), 0o755)


def stage_documents(root: Path, zsh_functions: str) -> None:
    share = root / "usr/share"
    install_tree(PROJECT / "conf", "**/*", share / "acmd")
    install_tree(PROJECT, "README.md", share / "doc/acmd")
    install_tree(PROJECT, "docs/*.*", share / "doc/acmd")
    with tempfile.TemporaryDirectory() as directory:
        generated = Path(directory)
        subprocess.run([sys.executable, PROJECT / "docs/man/generate.py", generated], check=True)
        for page in generated.glob("man*/*"):
            install(share / f"man/{page.relative_to(generated)}.gz", gzip.compress(page.read_bytes(), mtime=0))
        install(share / "bash-completion/completions/acmctl", (generated / "completion/acmctl.bash").read_bytes())
        install(share / "zsh" / zsh_functions / "_acmctl", (generated / "completion/_acmctl").read_bytes())


def stage(root: Path, *, python: str, zsh_functions: str) -> None:
    stage_program(root, python)
    install_tree(PROJECT / "systemd", "acmd*.s*", root / "usr/lib/systemd/system")
    stage_documents(root, zsh_functions)


def build_deb(work: Path, output: Path) -> Path:
    root, python = work / "deb", "/usr/bin/python3"
    stage(root, python=python, zsh_functions="vendor-completions")
    files = {file.relative_to(root): file.read_bytes() for file in sorted(root.rglob("*")) if file.is_file()}
    sums = "".join(f"{hashlib.md5(data, usedforsecurity=False).hexdigest()}  {name}\n" for name, data in files.items())
    install(root / "DEBIAN/md5sums", sums.encode())
    size_kib = sum(len(data) // 1024 + 1 for data in files.values())
    for template in (HERE / "debian").iterdir():
        content = render(f"debian/{template.name}", python=python, version=VERSION, size_kib=str(size_kib))
        install(root / "DEBIAN" / template.name, content, 0o755 if content.startswith(b"#!") else 0o644)
    package = output / f"acmd_{VERSION}-1_all.deb"
    command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "--build", root, package]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return package


def build_rpm(work: Path, output: Path) -> Path:
    # A link that the package points at a recent enough Python when it is installed.
    root, python = work / "rpm", "/usr/libexec/acmd-python"
    stage(root, python=python, zsh_functions="site-functions")
    install(work / "acmd.spec", render("acmd.spec", python=python, version=VERSION))
    package = output / f"acmd-{VERSION}-1.noarch.rpm"
    macros = {"staged": root, "_topdir": work, "_dbpath": work / "db", "_rpmdir": output, "_rpmfilename": package.name}
    definitions = [f"--define={name} {value}" for name, value in macros.items()]
    subprocess.run(["rpmbuild", "-bb", "--quiet", *definitions, work / "acmd.spec"], check=True)
    return package


FORMATS = {"deb": ("dpkg-deb", build_deb), "rpm": ("rpmbuild", build_rpm)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the directory to put the packages in")
    parser.add_argument("--format", choices=FORMATS, help="build only this one")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    os.umask(0o022)  # for the directories in the packages
    for name in [arguments.format] if arguments.format else FORMATS:
        tool, build = FORMATS[name]
        if not shutil.which(tool):
            sys.exit(f"cannot build the .{name}: {tool} is not installed; install it, or choose with --format")
        with tempfile.TemporaryDirectory() as work:
            print(build(Path(work), arguments.output.resolve()))


if __name__ == "__main__":
    main()
