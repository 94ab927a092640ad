"""The systems that the guest can be. ACMD_TEST_PLATFORM chooses one, and `make test-platforms` runs all but the first.

Nothing is installed on this machine. A platform unpacks its packages into a folder, the tree, which then has a kernel
and its headers. The guest's /usr is the tree's too, unless the platform borrows this machine's.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.packaging.packages import unpack_deb

# What the core of the tier runs in the guest, beside Debian's essential packages. The kernel needs tiny-initramfs or
# a slower maker of an initramfs, though the guest has its own.
USERLAND = (
    "busybox-static gcc ibacm ibverbs-providers iproute2 kmod libc6-dev libibumad3 librdmacm-dev make mawk "
    "netbase python3-pyverbs rdma-core rdmacm-utils systemd tiny-initramfs udev"
)


def run(*command: str | Path, **options) -> str:
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


def _dependency(package: str, pattern: str) -> str:
    listing = subprocess.run(["apt-cache", "depends", package], capture_output=True, text=True).stdout
    match = re.search(pattern, listing)
    return match[1] if match else ""


def _extract(tree: Path, *packages: str) -> None:
    run("apt-get", "download", *packages, cwd=tree.parent)
    for archive in tree.parent.glob("*.deb"):
        run("dpkg-deb", "--extract", archive, tree)
        archive.unlink()


def _point_headers_at(tree: Path) -> None:
    """Debian's headers expect to lie in /usr/src."""
    for makefile in tree.glob("usr/src/linux-headers-*64/Makefile"):
        makefile.write_text(makefile.read_text().replace(" /usr/src", f" {tree}/usr/src"))


def _bootstrap(tree: Path, suite: str, architecture: str, *options: str) -> None:
    packages = f"{USERLAND} linux-image-{architecture} linux-headers-{architecture}"
    run("mmdebstrap", f"--architectures={architecture}", f"--include={packages}", *options, suite, tree)


class Platform:
    """This machine's /usr, under the kernel that a metapackage names, or else ACMD_TEST_KERNEL."""

    qemu: tuple[str, ...] = ("qemu-system-x86_64", "-serial", "chardev:console", "-serial", "chardev:agent")
    tool_prefix = ""

    def __init__(self, metapackage: str = "") -> None:
        self._metapackage = metapackage

    def name(self) -> str:
        """The name of its folder, which is kept between runs. It is empty if apt knows no such kernel."""
        return os.environ.get("ACMD_TEST_KERNEL") or _dependency(self._metapackage, r": linux-image-(\d\S+)")

    def unpack(self, tree: Path) -> None:
        release = self.name()
        headers = f"linux-headers-{release}"
        others = [_dependency(headers, pattern) for pattern in (r"(linux-headers-\S+-common)", r"(linux-kbuild-\S+)")]
        _extract(tree, f"linux-image-{release}", headers, *others)
        _point_headers_at(tree)

    def userland(self, tree: Path) -> Path:
        return Path("/")

    def build(self, tree: Path, *command: str | Path) -> None:
        """Runs a build tool. The files that it is given must lie in the tree."""
        # An empty MAKEFLAGS keeps the options of an enclosing `make test` out of the kernel's build.
        run(*command, env={**os.environ, "MAKEFLAGS": ""})

    def install(self, tree: Path, deb: Path, package: Path) -> Path:
        """Returns a folder with the package's scripts in DEBIAN, and in usr what to lay over the guest's /usr."""
        return unpack_deb(deb, package)


class Debian13(Platform):
    """All of Debian 13, with the package installed by its own dpkg."""

    def name(self) -> str:
        return "debian-13"

    def unpack(self, tree: Path) -> None:
        _bootstrap(tree, "trixie", "amd64", "--variant=essential")

    def userland(self, tree: Path) -> Path:
        return tree

    def build(self, tree: Path, *command: str | Path) -> None:
        super().build(tree, "chroot", tree, *(str(word).replace(str(tree), "") for word in command))

    def install(self, tree: Path, deb: Path, package: Path) -> Path:
        shutil.copy(deb, tree / "tmp")
        run("chroot", tree, "dpkg", "--install", f"/tmp/{deb.name}")
        (package / "usr").mkdir(parents=True)
        run("dpkg-deb", "--control", deb, package / "DEBIAN")
        return package


class Arm64(Platform):
    """Debian 12 for arm64. None of its programs can run outside the guest, so its packages are only extracted."""

    qemu = (
        *("qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1"),
        *("-device", "pci-serial-2x,chardev1=console,chardev2=agent"),
    )
    tool_prefix = "aarch64-linux-gnu-"

    def name(self) -> str:
        return "arm64"

    def unpack(self, tree: Path) -> None:
        merge_usr = '--setup-hook=cd "$1" && for each in bin sbin lib; do mkdir -p usr/$each; ln -s usr/$each .; done'
        _bootstrap(tree, "bookworm", "arm64", "--variant=extract", "--include=?essential", merge_usr)
        # The packages' scripts would have done these two.
        (tree / "usr/bin/awk").symlink_to("mawk")
        run("/usr/bin/python3", "-m", "compileall", "-q", "-s", tree, "-p", "/", *tree.glob("usr/lib/python3*"))
        # The kernel's build runs its own helper programs, so those have to be this machine's.
        _extract(tree, next(tree.glob("usr/lib/linux-kbuild-*")).name)
        _point_headers_at(tree)

    def userland(self, tree: Path) -> Path:
        return tree


PLATFORMS = {
    "": Platform("linux-image-amd64"),
    "linux-6.12": Platform("linux-image-6.12-amd64"),
    "debian-13": Debian13(),
    "arm64": Arm64(),
}
CHOSEN = PLATFORMS[os.environ.get("ACMD_TEST_PLATFORM", "")]
