"""acmd's units in the guest, as an operator handles them."""

from tests.kernel.guest import Guest
from tests.kernel.subnet import FIRST, SECOND

DROP_INS = "/run/systemd/system/acmd.*.d"


class Service:
    def __init__(self, guest: Guest) -> None:
        self._guest = guest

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
            probe = f"ib_acme -f g -s {port.gid} -d fe80::2:0:0:1"
            self._guest.wait_until(lambda probe=probe: self._guest.succeeds(probe))

    def wait_for_successor(self, pid: int, within_s: float = 10) -> None:
        self._guest.wait_until(lambda: self.pid not in (0, pid) and self.show("SubState") == "running", within_s)

    def configure(self, *lines: str) -> None:
        self._guest.run("printf '%s\\n' " + " ".join(f"'{line}'" for line in lines) + " >/etc/rdma/ibacm_opts.cfg")

    def override(self, *lines: str, unit: str = "service") -> None:
        text, directory = "\n".join((f"[{unit.title()}]", *lines)), DROP_INS.replace("*", unit)
        self._guest.run(f"mkdir -p {directory}; cat >{directory}/test.conf <<'END'\n{text}\nEND")
        self._guest.run("systemctl daemon-reload")

    def journal(self, options: str = "") -> str:
        """What was logged since the last `remove`."""
        since = '--cursor "$(cat /run/cursor)"'
        return self._guest.run(f"journalctl --sync; journalctl -q -o short-monotonic {since} {options}")

    def remove(self) -> None:
        """Stops the units, and forgets all that a test did to them."""
        self._guest.run(
            "systemctl stop acmd.socket acmd.service\n"
            "systemctl reset-failed\n"
            "rm -f /etc/rdma/ibacm_*\n"
            f"if rm -r {DROP_INS} 2>/dev/null; then systemctl daemon-reload; fi\n"
            "journalctl --sync; journalctl -q -n 0 --show-cursor | sed 's/.*cursor: //' >/run/cursor"
        )
