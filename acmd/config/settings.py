"""All that the files say, read in one go so that a reload swaps it whole."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from acmd.config.addresses import Assignment, read_assignments, read_hosts
from acmd.config.lines import Problems
from acmd.config.options import Options, read_options
from acmd.wire.address import Address
from acmd.wire.ib import Gid

CONFIG_DIR = Path("/etc/rdma")


@dataclass(frozen=True)
class Settings:
    options: Options = field(default_factory=Options)
    assignments: list[Assignment] | None = None  # None: there is no address file
    hosts: dict[Address, Gid] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def _is_absent(path: Path) -> bool:
    """Not just out of reach, which its reader reports."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


@dataclass(frozen=True)
class Files:
    """A file that is named must exist; one in `directory` need not."""

    options: Path | None = None
    addresses: Path | None = None
    directory: Path = CONFIG_DIR

    def _find(self, named: Path | None, name: str) -> Path | None:
        return named or (None if _is_absent(self.directory / name) else self.directory / name)

    def read(self) -> Settings:
        problems = Problems()
        options_path = self._find(self.options, "ibacm_opts.cfg")
        options = read_options(options_path, problems) if options_path else Options()
        assignments = None
        if address_path := self._find(self.addresses, "ibacm_addr.cfg"):
            found = read_assignments(address_path, problems, allow_ips=options.ips_in_address_file)
            assignments = found if os.path.exists(address_path) else None
        hosts = read_hosts(options.addr_data_file, problems) if options.addr_preload else {}
        return Settings(options, assignments, hosts, problems.messages)
