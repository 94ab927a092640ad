"""Prepares what the guest boots: Debian's kernel, unpacked and never installed, with fakeib built for it.

ACMD_TEST_KERNEL names another release than the distribution's default, as in linux-image-RELEASE.
"""

import fcntl
import hashlib
import lzma
import os
import platform
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

INSIDE = Path(__file__).with_name("inside")
CACHE = Path(__file__).parents[2] / "build/kernel"
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
HOST_ETC = ("alternatives", "ld.so.cache", "libibverbs.d", "os-release", "protocols", "services")
HOST_COMMANDS = ("apt-get", "cpio", "depmod", "gcc", "make", "qemu-system-x86_64", "zstd")
GUEST_COMMANDS = ("busybox", "cmtime", "fi_pingpong", "ib_write_bw", "ibacm", "mpirun", "NPopenmpi", "rdma", "udevadm")
FILES = ("/usr/lib/systemd/systemd", "/usr/include/rdma/rdma_cma.h", "/usr/lib/python3/dist-packages/pyverbs")


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path
    usr: Path
    """The modules and the test programs, to be laid over the guest's /usr."""


def missing_prerequisite() -> str | None:
    if platform.machine() != "x86_64":
        return "the guest runs the host's /usr, and is an x86-64 machine"
    missing = [name for name in HOST_COMMANDS + GUEST_COMMANDS if not shutil.which(name)]
    missing += [name for name in FILES if not Path(name).exists()]
    if missing:
        return f"{', '.join(missing)} not found; run make system-packages"
    return None if _release() else "apt knows no linux-image-amd64; run apt-get update"


@contextmanager
def sole_builder() -> Iterator[None]:
    """Several pytest processes, each with a guest of its own, share what is kept under build/."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def prepare() -> Image:
    release = _release()
    root = CACHE / release
    if not (root / "unpacked").exists():
        _unpack_kernel(release, root)
    if not (root / "vmlinux").exists():
        _decompress_kernel(root / f"packages/boot/vmlinuz-{release}", root / "vmlinux")
    sources = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(INSIDE.rglob("*.[ch]")))).hexdigest()
    stamp = root / "compiled"
    if not stamp.exists() or stamp.read_text() != sources:
        _compile(release, root)
        stamp.write_text(sources)
    _pack_initramfs(release, root)
    return Image(root / "vmlinux", root / "initramfs", root / "usr")


def _run(*command: str | Path, **options) -> str:
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


def _dependency(package: str, pattern: str) -> str:
    listing = subprocess.run(["apt-cache", "depends", package], capture_output=True, text=True).stdout
    match = re.search(pattern, listing)
    return match[1] if match else ""


def _release() -> str:
    return os.environ.get("ACMD_TEST_KERNEL") or _dependency("linux-image-amd64", r": linux-image-(\d\S+)")


def _unpack_kernel(release: str, root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    (root / "usr/lib").mkdir(parents=True)
    headers = f"linux-headers-{release}"
    packages = root / "packages"
    build_files = [_dependency(headers, pattern) for pattern in (r"(linux-headers-\S+-common)", r"(linux-kbuild-\S+)")]
    _run("apt-get", "download", f"linux-image-{release}", headers, *build_files, cwd=root)
    for archive in root.glob("*.deb"):
        _run("dpkg-deb", "--extract", archive, packages)
        archive.unlink()
    makefile = packages / f"usr/src/{headers}/Makefile"
    makefile.write_text(makefile.read_text().replace(" /usr/src", f" {packages}/usr/src"))
    next(packages.glob("**/lib/modules")).rename(root / "usr/lib/modules")
    (root / "unpacked").touch()


def _decompress_kernel(packed: Path, target: Path) -> None:
    """QEMU boots the ELF file directly, which spares the guest seconds of unpacking itself."""
    content = packed.read_bytes()
    setup_sectors, payload_offset, payload_size = struct.unpack_from("<497xB86xII", content)
    start = (setup_sectors + 1) * 512 + payload_offset
    stream = content[start : start + payload_size - 4]  # the rest is the unpacked size
    # zstd reads xz too, and Debian's kernels come in both.
    target.write_bytes(subprocess.run(["zstd", "-dc"], input=stream, stdout=subprocess.PIPE, check=True).stdout)


def _compile(release: str, root: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(INSIDE / "fakeib", directory, dirs_exist_ok=True)
        headers = root / f"packages/usr/src/linux-headers-{release}"
        # An empty MAKEFLAGS keeps the options of an enclosing `make test` out of the kernel's build.
        environment = {**os.environ, "MAKEFLAGS": ""}
        options = ("--jobs", "-C", headers, f"M={directory}", "CONFIG_DEBUG_INFO_BTF_MODULES=")
        _run("make", *options, "modules", env=environment)
        _run("strip", "-g", "-o", root / f"usr/lib/modules/{release}/fakeib.ko", Path(directory, "fakeib.ko"))
    _run("depmod", "--basedir", root / "usr", release)
    (root / "usr/bin").mkdir(exist_ok=True)
    for source in INSIDE.glob("*.c"):
        _run("gcc", "-Wall", "-Werror", "-o", root / "usr/bin" / source.stem, source, "-lrdmacm", "-libverbs")


def _pack_initramfs(release: str, root: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory)
        for name in ("bin", "etc", "modules"):
            (tree / name).mkdir()
        shutil.copy(INSIDE / "init", tree)
        shutil.copy(shutil.which("busybox"), tree / "bin")
        _run("cp", "-a", *(f"/etc/{name}" for name in HOST_ETC), tree / "etc")
        plan = _run("modprobe", "-d", root / "usr", "-S", release, "--show-depends", "--all", *BOOT_MODULES)
        for position, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.MULTILINE))):
            content = Path(module).read_bytes()
            unpacked = lzma.decompress(content) if module.endswith(".xz") else content
            (tree / f"modules/{position:02}.ko").write_bytes(unpacked)
        _run("sh", "-c", 'find . | cpio --quiet -o -H newc >"$0"', root / "initramfs.new", cwd=tree)
    (root / "initramfs.new").replace(root / "initramfs")  # another guest may be reading it
