"""The source packages build, by the manual's commands, on a machine with no network and without this checkout."""

from acmd import __version__
from tests.packaging.packages import PROJECT, in_manual, output_of


def command_in_manual(start):
    return in_manual(rf"^{start} [^#\n]*")


def build_offline(machine, files, command):
    for file in files:
        machine.upload(file)
    assert machine.run("ip -brief link show up").split()[::4] == ["lo"]
    machine.run(f"if [ -d {PROJECT} ]; then mount -t tmpfs none {PROJECT}; fi; cd /tmp; export HOME=/tmp; {command}")


def test_the_debian_source_package_builds_the_same_files_offline(machine, deb):
    sources = [file for file in deb.parent.glob("acmd_*") if file != deb]
    build_offline(machine, sources, command_in_manual("dpkg-source"))
    assert machine.run(f"dpkg-deb --info /tmp/{deb.name} md5sums") == output_of("dpkg-deb", "--info", deb, "md5sums")
    changelog = f"dpkg-deb --fsys-tarfile /tmp/{deb.name} | tar -xO ./usr/share/doc/acmd/changelog.Debian.gz | zcat"
    assert machine.run(changelog).startswith(f"acmd ({__version__}-1)")


def test_the_source_rpm_builds_the_same_files_offline(machine, rpm, tmp_path):
    # This machine's rpm database is empty, so it does not know that Python is installed.
    build_offline(machine, rpm.parent.glob("*.src.rpm"), command_in_manual("rpmbuild") + " --nodeps")
    query = ["--query", "--package", "--queryformat=[%{FILEDIGESTS}:%{FILENAMES},]%{CHANGELOGTEXT}"]
    rebuilt = machine.run(f"rpm {' '.join(query)} /tmp/rpmbuild/RPMS/noarch/{rpm.name}")
    assert rebuilt == output_of("rpm", "--dbpath", tmp_path / "db", *query, rpm)
    assert f"Release {__version__}." in rebuilt
