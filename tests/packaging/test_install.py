"""dpkg and rpm install, upgrade and remove the packages, scripts and all, on a machine with no adapter."""

import subprocess
from typing import NamedTuple

import pytest

from acmd import __version__
from tests.lab.waiting import wait_for

SITE_OPTIONS = "log_level 1\n"
LEFTOVERS = "find /usr /etc -xdev -name '*acmd*' -o -name '*acmctl*'"


class Manager(NamedTuple):
    install: str
    verify: str
    remove: str


MANAGERS = {
    "deb": Manager("dpkg --install", "dpkg --verify acmd", "dpkg --purge acmd"),
    # This machine's rpm database is empty, so it knows none of the dependencies.
    "rpm": Manager("rpm --upgrade --force --nodeps", "rpm --verify --nodeps acmd", "rpm --erase acmd"),
}


@pytest.mark.parametrize("kind", MANAGERS)
def test_a_package_installs_runs_upgrades_and_leaves_nothing_behind(request, machine, kind):
    manager, package = MANAGERS[kind], machine.upload(request.getfixturevalue(kind))
    options = machine.root / "etc/rdma/ibacm_opts.cfg"
    options.write_text(SITE_OPTIONS)
    before = machine.run(LEFTOVERS)

    for _ in ("install", "upgrade"):
        assert "warning" not in machine.run(f"{manager.install} {package}")
        imports = machine.run("$(sed -n '1s/#!//p' /usr/bin/acmctl) -B -v /usr/bin/acmctl --help")
        assert "code object from '/usr/lib/acmd/acmd/ctl/__pycache__/main." in imports
    assert machine.run(manager.verify) == ""
    assert machine.run("systemctl is-enabled acmd.service acmd.socket || true").split() == ["disabled"] * 2
    assert __version__ in machine.run("acmd --version; acmd --check-config")

    with subprocess.Popen(machine.command("exec acmd -P")) as daemon:
        try:
            wait_for((machine.root / "run/acmd.sock").exists, "the control socket")
            assert "ib_acm_resolve_ip failed" in machine.run("timeout 5 ib_acme -f i -d 127.0.0.1 || true")
            assert "adapter" in machine.run("acmctl status || true")
            assert "acmd_" in machine.run("acmctl metrics")
        finally:
            daemon.terminate()
    assert daemon.returncode == 0

    machine.run("systemctl enable acmd")
    assert "warning" not in machine.run(manager.remove)
    assert machine.run(LEFTOVERS) == before
    assert list(options.parent.iterdir()) == [options] and options.read_text() == SITE_OPTIONS
