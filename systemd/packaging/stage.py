"""Copies acmd's files to where a package has them. debian/rules and the spec run it, in the unpacked sources.

It needs no network and only the standard library, and must run on the build machine's python3, which on RHEL 9 is 3.9.
"""

import argparse
import gzip
import os
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1]
PREBUILT = SOURCE / "prebuilt"
PUBLIC = "usr/lib/acmd/public"
COMMANDS = {"usr/sbin/acmd": "acmd.main", "usr/sbin/acm-keeper": "acmd.keeper.main", "usr/bin/acmctl": "acmd.ctl.main"}


def install(target: Path, content: bytes, mode: int = 0o644) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)
    target.chmod(mode)


def install_tree(source: Path, pattern: str, target: Path) -> None:
    for file in source.glob(pattern):
        if file.is_file():
            install(target / file.relative_to(source), file.read_bytes())


def stage_program(root: Path, python: str) -> None:
    library = root / "usr/lib/acmd"
    install_tree(SOURCE / "acmd", "**/*.py", library / "acmd")
    for wheel in (PREBUILT / "wheels").iterdir():
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                if not member.is_dir() and "/_tests/" not in member.filename:
                    install(library / member.filename, archive.read(member))
    launcher = (HERE / "launcher.in").read_text().replace("@python@", python)
    for command, module in COMMANDS.items():
        install(root / command, launcher.replace("@module@", module).encode(), 0o755)
    install_tree(SOURCE / "systemd", "acmd*.s*", root / "usr/lib/systemd/system")
    install(root / "usr/lib/sysctl.d/10-acmd.conf", (SOURCE / "conf/10-acmd.conf").read_bytes())


def stage_client(root: Path, site_directories: list[str]) -> None:
    """Lets the node's Python import acmd.client, and none of the private libraries but construct, which that needs.

    Python puts what a .pth file names after the site directory, so a construct that the site has installed wins.
    """
    public = root / PUBLIC
    public.mkdir()
    for name in ("acmd", "construct"):
        (public / name).symlink_to(f"../{name}")
    for directory in site_directories:
        install(root / directory.lstrip("/") / "acmd.pth", f"/{PUBLIC}\n".encode())


def stage_documents(share: Path, zsh_functions: str) -> None:
    install_tree(SOURCE / "conf", "**/*", share / "acmd")
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "docs/**/*.png"):
        install_tree(SOURCE, pattern, share / "doc/acmd")
    # The manual links to source files and samples by their places in a checkout.
    (share / "doc/acmd/acmd").symlink_to("../../../lib/acmd/acmd")
    (share / "doc/acmd/conf").symlink_to("../../acmd")
    for page in PREBUILT.glob("man*/*"):
        target = share / f"man/{page.relative_to(PREBUILT)}.gz"
        target.parent.mkdir(parents=True, exist_ok=True)
        with gzip.GzipFile(target, "wb", mtime=0) as compressed:
            compressed.write(page.read_bytes())
    install(share / "bash-completion/completions/acmctl", (PREBUILT / "completion/acmctl.bash").read_bytes())
    install(share / "zsh" / zsh_functions / "_acmctl", (PREBUILT / "completion/_acmctl").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the directory that stands for /")
    parser.add_argument("--python", required=True, help="the interpreter that the installed commands name")
    parser.add_argument("--zsh-functions", required=True, help="the directory for completion, under /usr/share/zsh")
    parser.add_argument("--site", required=True, nargs="+", help="the site directory of each Python that may be there")
    arguments = parser.parse_args()
    os.umask(0o022)  # Everybody must be able to read the package's directories.
    stage_program(arguments.root, arguments.python)
    stage_client(arguments.root, arguments.site)
    stage_documents(arguments.root / "usr/share", arguments.zsh_functions)


if __name__ == "__main__":
    main()
