"""What the two packages hold and need."""

from importlib.metadata import distributions, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from acmd import __version__
from tests.packaging.packages import MANUAL, PROJECT, output_of
from tests.unit.test_docs import PAGES, links

EXPECTED = {
    "/usr/bin/acmctl",
    "/usr/sbin/acmd",
    "/usr/lib/acmd/acmd/main.py",
    "/usr/lib/acmd/trio/__init__.py",
    "/usr/lib/sysctl.d/10-acmd.conf",
    "/usr/lib/systemd/system/acmd.service",
    "/usr/lib/systemd/system/acmd.socket",
    "/usr/share/bash-completion/completions/acmctl",
    "/usr/share/doc/acmd/CHANGELOG.md",
    "/usr/share/doc/acmd/acmd",
    "/usr/share/doc/acmd/conf",
    "/usr/share/man/man1/acmctl.1.gz",
    "/usr/share/man/man8/acmd.8.gz",
    *(f"/usr/share/acmd/{file.name}" for file in (PROJECT / "conf").iterdir()),
    *(f"/usr/share/doc/acmd/{file.relative_to(PROJECT)}" for file in MANUAL),
}


def deb_files(package) -> set[str]:
    return {line.split()[5][1:].rstrip("/") for line in output_of("dpkg-deb", "--contents", package).splitlines()}


def check_files(files: set[str]) -> None:
    assert files >= EXPECTED
    assert any("/man5/" in file for file in files) and any(file.endswith("/_acmctl") for file in files)
    assert not [file for file in files if file.startswith("/etc") or file.endswith((".so", ".pyc"))]


def test_the_debs_files_and_dependencies(deb):
    check_files(deb_files(deb))
    assert output_of("dpkg-deb", "--show", "--showformat=${Version} ${Depends}; ${Recommends}", deb) == (
        f"{__version__}-1 python3 (>= 3.10), libibverbs1, ibverbs-providers, libibumad3; python3-pyverbs"
    )


def test_the_rpms_files_and_dependencies(rpm, tmp_path):
    def query(option: str) -> set[str]:
        return set(output_of("rpm", "--dbpath", tmp_path, "--query", "--package", option, rpm).splitlines())

    check_files(query("--list"))
    assert query("--recommends") == {"(python3-pyverbs if python3 >= 3.10)"}
    assert query("--provides") == {f"acmd = {__version__}-1"}
    assert {need for need in query("--requires") if not need.startswith("rpmlib(")} == {
        "/bin/sh",
        "findutils",
        "(python3 >= 3.10 or python3.14 or python3.13 or python3.12 or python3.11 or python311)",
        "(libibverbs or libibverbs1)",
        "(libibumad or libibumad3)",
    }


def test_each_link_in_the_packaged_manual_leads_to_a_file_of_the_package(deb, tmp_path):
    output_of("dpkg-deb", "--extract", deb, tmp_path)
    pages = [tmp_path / "usr/share/doc/acmd" / page.relative_to(PROJECT) for page in PAGES]
    targets = {file for page in pages for file, _ in links(page)}
    assert {file for file in targets if not (file.exists() and file.is_relative_to(tmp_path))} == set()
    assert {".md", ".png", ".py", ".yml"} <= {file.suffix for file in targets}


def test_the_deb_can_be_installed_beside_ibacm(deb):
    shared = deb_files(deb) & set(output_of("dpkg", "--listfiles", "ibacm").split())
    assert not [file for file in shared if not Path(file).is_dir()]


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_bundle_is_complete_for_every_python(deb, tmp_path, python):
    output_of("dpkg-deb", "--extract", deb, tmp_path)
    bundled = {canonicalize_name(one.name): one for one in distributions(path=[str(tmp_path / "usr/lib/acmd")])}
    needs = [*requires("acmd"), *(need for one in bundled.values() for need in one.requires or ())]
    for need in map(Requirement, needs):
        if not need.marker or need.marker.evaluate({"python_version": python, "extra": ""}):
            assert bundled[canonicalize_name(need.name)].version in need.specifier
    for one in bundled.values():
        assert python in SpecifierSet(one.metadata.get("Requires-Python", ""))
