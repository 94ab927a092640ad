"""All that the files say, read in one go so that a reload swaps it whole."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from acmd.config.addresses import Assignment, read_assignments
from acmd.config.hosts import Hosts, TooManyHosts, read_hosts
from acmd.config.lines import Problems
from acmd.config.options import Options, OptionSource, default_sources, read_options

CONFIG_DIR = Path("/etc/rdma")


@dataclass(frozen=True)
class Settings:
    """The options, this node's names and the peers' GIDs, with what was wrong in their files."""

    options: Options = field(default_factory=Options)
    assignments: list[Assignment] | None = None  # None: there is no address file
    hosts: Hosts = field(default_factory=Hosts)
    problems: list[str] = field(default_factory=list)
    sources: dict[str, OptionSource] = field(default_factory=default_sources)  # by the option's name in the file
    too_large: str | None = None  # the problem that left the hosts file unread; a reload should then change nothing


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
        if named:
            return named
        usual = self.directory / name
        return None if _is_absent(usual) else usual

    def read(self, room_bytes: float = math.inf, *, with_hosts: bool = True) -> Settings:
        """The settings, whose hosts take no more memory than `room_bytes`."""
        problems = Problems()
        options = Options()
        sources = default_sources()
        if options_path := self._find(self.options, "ibacm_opts.cfg"):
            options, sources = read_options(options_path, problems)
        assignments = None
        if address_path := self._find(self.addresses, "ibacm_addr.cfg"):
            found = read_assignments(address_path, problems, allow_ips=options.ips_in_address_file)
            assignments = found if os.path.exists(address_path) else None
        with_hosts = with_hosts and options.addr_preload
        try:
            hosts = read_hosts(options.addr_data_file, problems, room_bytes) if with_hosts else Hosts()
        except TooManyHosts as error:
            return Settings(options, assignments, Hosts(), [*problems.messages, str(error)], sources, str(error))
        return Settings(options, assignments, hosts, problems.messages, sources)
