"""A throwaway copy of this machine, with no adapter, no network and no running systemd, to install packages on."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.packaging.packages import output_of, require

# Without man-db's flag file, dpkg does not index every man page of the machine after each step.
# /proc/sys is read-only, so that no package's script can change a setting of the real machine.
SETUP = """
mount -t tmpfs none "$1" && cd "$1" && mkdir changes work root &&
mount -t overlay -o lowerdir=/,upperdir=changes,workdir=work none root &&
for directory in dev run tmp etc/rdma; do mkdir -p root/$directory && mount -t tmpfs none root/$directory; done &&
mknod -m 666 root/dev/null c 1 3 && mount -t proc none root/proc && ip link set lo up &&
mount --bind -o ro root/proc/sys root/proc/sys &&
rm -f root/var/lib/man-db/auto-update &&
exec chroot root sh -c 'echo ready; exec sleep infinity'
"""


class Machine:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.root = Path(f"/proc/{pid}/root")

    def command(self, script: str) -> list[str]:
        enter = ["nsenter", "--target", str(self._pid), "--mount", "--net", "--root", "--wd"]
        return [*enter, "env", "-i", "PATH=/usr/sbin:/usr/bin", "sh", "-ec", f"exec 2>&1; {script}"]

    def run(self, script: str) -> str:
        return output_of(*self.command(script))

    def upload(self, file: Path) -> str:
        shutil.copy(file, self.root / "tmp")
        return f"/tmp/{file.name}"


@contextmanager
def throwaway_machine(directory: Path) -> Iterator[Machine]:
    require("unshare", "nsenter", "ip")
    if os.geteuid():
        pytest.skip("making a throwaway machine needs root")
    command = ["unshare", "--mount", "--net", "sh", "-c", SETUP, "sh", directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"ready\n"
            yield Machine(holder.pid)
        finally:
            holder.kill()
