"""dpkg and rpm install, upgrade and remove the packages, scripts and all, on a machine with no adapter."""

import subprocess
from typing import NamedTuple

import pytest

from acmd import __version__
from tests.lab.waiting import wait_for
from tests.packaging.packages import output_of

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


@pytest.mark.parametrize("kind", MANAGERS)
def test_the_nodes_python_can_use_the_client_and_gains_no_other_library(request, machine, kind):
    # This machine's Python is Debian's, so it has to be told of the directory that an rpm system's would read.
    sites = {"deb": "", "rpm": "site.addsitedir('/usr/lib/python3.%d/site-packages' % sys.version_info.minor)"}
    (machine.root / "tmp/start.py").write_text(f"import pkgutil, site, sys\n{sites[kind]}\n")

    def python(code):
        return machine.run(f"(cat /tmp/start.py; echo '{code}') | python3 -I")

    modules = "print(*(module.name for module in pkgutil.iter_modules()))"
    before = set(python(modules).split())
    machine.run(f"{MANAGERS[kind].install} {machine.upload(request.getfixturevalue(kind))}")
    assert set(python(modules).split()) == before | {"acmd", "construct"}

    with subprocess.Popen(machine.command("exec acmd --simulate 4 --run-dir /tmp/run")) as daemon:
        try:
            wait_for((machine.root / "tmp/run/acmd.sock").exists, "the control socket")
            lookup = (
                'from acmd.client import Client; print(Client("/tmp/run/ibacm-unix.sock").resolve_lid(3).path.dlid)'
            )
            assert python(lookup) == "3\n"
        finally:
            daemon.terminate()


PYTHON_SPEC = """
Name: {name}
Version: 1
Release: 1
Summary: This machine's interpreter under another name
License: Unspecified
AutoReqProv: no
%global __os_install_post %{{nil}}
%global _build_id_links none
%global _binary_payload w.ufdio
%description
%install
install -D /usr/bin/python3 %{{buildroot}}/usr/bin/{name}
%files
/usr/bin/{name}
"""


def python_rpm(name, directory):
    (directory / "python.spec").write_text(PYTHON_SPEC.format(name=name))
    macros = {"_topdir": directory, "_dbpath": directory / "db", "_rpmdir": directory, "_rpmfilename": f"{name}.rpm"}
    definitions = [f"--define={macro} {value}" for macro, value in macros.items()]
    output_of("rpmbuild", "-bb", *definitions, directory / "python.spec")
    return directory / f"{name}.rpm"


def test_the_rpm_follows_when_one_python_is_replaced_by_another(machine, rpm, tmp_path_factory):
    """As on RHEL 9, python3 will not do here, and each newer Python is a package of its own."""
    directory = tmp_path_factory.mktemp("pythons")
    older, newer = (machine.upload(python_rpm(name, directory)) for name in ("python3.11", "python3.12"))
    install = "rpm --install --nodeps"
    machine.run(f"rm /usr/bin/python3 /usr/bin/python3.*; {install} {older} {machine.upload(rpm)}")
    # With these, the package's scripts take systemd to be running, and each call of systemctl is noted.
    machine.run("mkdir -p /run/systemd/system; rm /usr/bin/systemctl")
    (machine.root / "usr/bin/systemctl").write_text('#!/bin/sh\necho "$@" >>/run/calls\n')
    machine.run("chmod +x /usr/bin/systemctl; touch /run/calls")

    def python_and_restarts():
        assert __version__ in machine.run("acmctl --version")
        python = machine.run("basename $(readlink /usr/libexec/acmd-python)").strip()
        return python, machine.run("cat /run/calls").count("try-restart acmd.service")

    machine.run(f"{install} {newer}")
    assert python_and_restarts() == ("python3.11", 0)
    assert "warning" not in machine.run("rpm --erase --nodeps python3.11")
    assert python_and_restarts() == ("python3.12", 1)
    # The other order leaves acmd with no Python for a while.
    assert "warning" not in machine.run(f"rpm --erase --nodeps python3.12; {install} {older}")
    assert python_and_restarts() == ("python3.11", 2)
