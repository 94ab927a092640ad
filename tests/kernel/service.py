"""acmd in the guest: the node's units, as an operator handles them, and daemons on its peers."""

import json
import re
import shlex
from typing import Any

from tests.kernel.guest import Guest, Program
from tests.kernel.subnet import FIRST, SECOND, SM, Event, Port

DROP_INS = "/run/systemd/system/acmd.*.d"
FILES = "/etc/rdma/ibacm_*"
CURSOR = "/run/cursor"


def control(guest: Guest, path: str, name: str, **arguments: object) -> Any:
    """The result of a control command, without the seconds that acmctl takes to start in the guest."""
    request = json.dumps({"command": name, **arguments})
    last = json.loads(guest.call("exchange", path, request).splitlines()[-1])
    assert "result" in last, last
    return last["result"]


class Service:
    """acmd.service and acmd.socket, with their drop-ins, files and journal."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self.shared = False
        """Whether the daemon may go on to serve the next test."""
        self.check_journal()

    def show(self, name: str, unit: str = "acmd.service") -> str:
        return self._guest.run(f"systemctl show --value --property {name} {unit}")

    @property
    def pid(self) -> int:
        return int(self.show("MainPID"))

    def start(self) -> None:
        self._guest.run("systemctl start acmd")
        self.wait_for_ports()

    def wait_for_ports(self) -> None:
        for port in (FIRST, SECOND):
            probe = f"ib_acme -f g -s {port.gid} -d {SM.gid}"
            self._guest.wait_until(lambda probe=probe: self._guest.succeeds(probe))

    def wait_for_successor(self, pid: int, within_s: float = 10) -> None:
        self._guest.wait_until(lambda: self.pid not in (0, pid) and self.show("SubState") == "running", within_s)

    def command(self, name: str, **arguments: object) -> Any:
        return control(self._guest, "/run/acmd.sock", name, **arguments)

    def forget(self) -> None:
        """Empties the caches, and ends whatever the ports had under way or had concluded about the SA."""
        for port in (FIRST, SECOND):
            self._guest.run(port.event_command(Event.SM_CHANGE))
        self.command("flush")
        self.wait_for_ports()

    def configure(self, *lines: str) -> None:
        self.shared = False
        self._guest.run("printf '%s\\n' " + " ".join(f"'{line}'" for line in lines) + " >/etc/rdma/ibacm_opts.cfg")

    def override(self, *lines: str, unit: str = "service") -> None:
        self.shared = False
        text = "\n".join((f"[{unit.title()}]", *lines))
        directory = DROP_INS.replace("*", unit)
        self._guest.run(f"mkdir -p {directory}; cat >{directory}/test.conf <<'END'\n{text}\nEND")
        self._guest.run("systemctl daemon-reload")

    def journal(self, options: str = "") -> str:
        """What was logged during this test."""
        since = f'--cursor "$(cat {CURSOR})"'
        return self._guest.run(f"journalctl --sync; journalctl -q -o short-monotonic {since} {options}")

    def check_journal(self) -> None:
        """Shows what was logged since the last check, and fails on a traceback or a kernel fault in it."""
        journal = self._guest.run(f"journalctl --sync; journalctl -q -o short-monotonic --cursor-file {CURSOR}")
        print(journal[-20000:])
        assert not re.search(r"Traceback \(most recent|kernel: (BUG|WARNING|Oops)", journal)

    def is_as_shared(self) -> bool:
        """Whether the test left the shared daemon running, with no file and no drop-in."""
        return self.shared and self._guest.succeeds(
            f"for each in {FILES} {DROP_INS}; do test ! -e $each; done\n"
            'test "$(systemctl is-active acmd.socket acmd.service | uniq)" = active\n'
            "systemctl reset-failed"
        )

    def remove(self) -> None:
        """Stops the units, and forgets all that a test did to them."""
        self.shared = False
        self._guest.run(
            "systemctl stop acmd.socket acmd.service\n"
            "systemctl reset-failed\n"
            f"rm -f {FILES}\n"
            f"if rm -r {DROP_INS} 2>/dev/null; then systemctl daemon-reload; fi"
        )


class PeerDaemon(Program):
    """acmd on a peer's node, without systemd and with these lines as its option file. It logs to the guest's journal.

    The kernel sends its path queries only to the first network namespace, so this daemon never hears them.
    """

    def __init__(self, guest: Guest, port: Port, *options: str) -> None:
        lines = " ".join(f"'{line}'" for line in ("log_file stderr", *options))
        script = (
            f"hostname {port.namespace}; ip link set lo up; "
            "for each in /run /etc/rdma; do mount -t tmpfs none $each; done; "
            f"printf '%s\\n' {lines} >/etc/rdma/ibacm_opts.cfg; exec acmd -P"
        )
        super().__init__(guest, f"ip netns exec {port.namespace} unshare --uts sh -ec {shlex.quote(script)}")
        probe = self.beside(f"ib_acme -f g -s {port.gid} -d {SM.gid}")
        guest.wait_until(lambda: guest.succeeds(probe), 20)

    def beside(self, command: str) -> str:
        """The command on the peer's node, where it finds this daemon's sockets."""
        return f"nsenter --target {self.pid} --net --mount --uts {command}"

    def command(self, name: str, **arguments: object) -> Any:
        return control(self._guest, f"/proc/{self.pid}/root/run/acmd.sock", name, **arguments)
