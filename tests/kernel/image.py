"""Prepares what the guest boots: the chosen platform's kernel, with fakeib and the test programs built for it.

The work is kept under build/kernel, in a folder for each platform. Remove that to get the platform's newest packages.
"""

import fcntl
import hashlib
import lzma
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

from tests.kernel.platforms import CHOSEN, run

INSIDE = Path(__file__).with_name("inside")
CACHE = Path(__file__).parents[2] / "build/kernel"
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
ETC = ("alternatives", "ld.so.cache", "libibverbs.d", "os-release", "protocols", "services")
HOST_COMMANDS = ("apt-get", "cpio", "depmod", "gcc", "make", "qemu-system-x86_64", "zstd")
GUEST_COMMANDS = ("busybox", "cmtime", "fi_pingpong", "ib_write_bw", "ibacm", "mpirun", "NPopenmpi", "rdma", "udevadm")
FILES = ("/usr/lib/systemd/systemd", "/usr/include/rdma/rdma_cma.h", "/usr/lib/python3/dist-packages/pyverbs")


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path
    usr: Path
    """The modules and the test programs, to be laid over the guest's /usr."""
    tree: Path
    """The platform's packages."""


def missing_prerequisite() -> str | None:
    if platform.machine() != "x86_64":
        return "the guest runs the host's /usr, and is an x86-64 machine"
    missing = [name for name in HOST_COMMANDS + GUEST_COMMANDS if not shutil.which(name)]
    missing += [name for name in FILES if not Path(name).exists()]
    if missing:
        return f"{', '.join(missing)} not found; run make system-packages"
    return None if CHOSEN.name() else "apt does not know the guest's kernel; run apt-get update"


@contextmanager
def sole_builder() -> Iterator[None]:
    """Several pytest processes, each with a guest of its own, share what is kept under build/."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def prepare() -> Image:
    root = CACHE / CHOSEN.name()
    tree = root / "packages"
    if not (root / "unpacked").exists():
        shutil.rmtree(root, ignore_errors=True)
        (root / "usr/lib").mkdir(parents=True)
        CHOSEN.unpack(tree)
        next(filter(Path.exists, (tree / "usr/lib/modules", tree / "lib/modules"))).rename(root / "usr/lib/modules")
        (root / "unpacked").touch()
    (release,) = (each.name for each in (root / "usr/lib/modules").iterdir())
    if not (root / "vmlinux").exists():
        _decompress_kernel(tree / f"boot/vmlinuz-{release}", root / "vmlinux")
    sources = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(INSIDE.rglob("*.[ch]")))).hexdigest()
    stamp = root / "compiled"
    if not stamp.exists() or stamp.read_text() != sources:
        _compile(release, tree, root / "usr")
        stamp.write_text(sources)
    _pack_initramfs(release, CHOSEN.userland(tree), root)
    return Image(root / "vmlinux", root / "initramfs", root / "usr", tree)


def _decompress_kernel(packed: Path, target: Path) -> None:
    """QEMU boots the ELF file directly, which spares the guest seconds of unpacking itself."""
    content = packed.read_bytes()
    if content[0x202:0x206] != b"HdrS":  # Only x86's kernels are packed.
        target.write_bytes(content)
        return
    setup_sectors, payload_offset, payload_size = struct.unpack_from("<497xB86xII", content)
    start = (setup_sectors + 1) * 512 + payload_offset
    stream = content[start : start + payload_size - 4]  # the rest is the unpacked size
    # zstd reads xz too, and Debian's kernels come in both.
    target.write_bytes(subprocess.run(["zstd", "-dc"], input=stream, stdout=subprocess.PIPE, check=True).stdout)


def _compile(release: str, tree: Path, usr: Path) -> None:
    prefix = CHOSEN.tool_prefix
    with tempfile.TemporaryDirectory(dir=tree) as directory:
        sources = shutil.copytree(INSIDE, Path(directory, "inside"))
        options = (f"M={sources}/fakeib", f"CROSS_COMPILE={prefix}", "CONFIG_DEBUG_INFO_BTF_MODULES=")
        CHOSEN.build(tree, "make", "--jobs", "-C", tree / f"usr/src/linux-headers-{release}", *options, "modules")
        run(f"{prefix}strip", "-g", "-o", usr / f"lib/modules/{release}/fakeib.ko", sources / "fakeib/fakeib.ko")
        (usr / "bin").mkdir(exist_ok=True)
        for source in sources.glob("*.c"):
            program = source.with_suffix("")
            options = (f"--sysroot={CHOSEN.userland(tree)}/", "-Wall", "-Werror", "-o", program)
            CHOSEN.build(tree, f"{prefix}gcc", *options, source, "-lrdmacm", "-libverbs")
            shutil.copy(program, usr / "bin")
    run("depmod", "--basedir", usr, release)


def _pack_initramfs(release: str, userland: Path, root: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory)
        for name in ("bin", "etc", "modules"):
            (tree / name).mkdir()
        shutil.copy(INSIDE / "init", tree)
        shutil.copy(userland / "bin/busybox", tree / "bin")
        run("cp", "-a", *filter(Path.exists, (userland / "etc" / name for name in ETC)), tree / "etc")
        plan = run("modprobe", "-d", root / "usr", "-S", release, "--show-depends", "--all", *BOOT_MODULES)
        for position, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.MULTILINE))):
            content = Path(module).read_bytes()
            unpacked = lzma.decompress(content) if module.endswith(".xz") else content
            (tree / f"modules/{position:02}.ko").write_bytes(unpacked)
        run("sh", "-c", 'find . | cpio --quiet -o -H newc >"$0"', root / "initramfs.new", cwd=tree)
    (root / "initramfs.new").replace(root / "initramfs")  # another guest may be reading it
