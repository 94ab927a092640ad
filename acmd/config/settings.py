"""All that the configuration files say, as one value, so that a reload replaces it whole."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from acmd.config.addresses import Assignment, read_assignments
from acmd.config.hosts import Hosts, read_hosts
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


def _is_absent(path: Path) -> bool:
    """False for a file that exists but is out of reach, so that its reader reports the error."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


@dataclass(frozen=True)
class Files:
    """Where the files are. One that the command line names must exist; one in `directory` need not."""

    options: Path | None = None
    addresses: Path | None = None
    directory: Path = CONFIG_DIR

    def _find(self, named: Path | None, name: str) -> Path | None:
        if named:
            return named
        usual = self.directory / name
        return None if _is_absent(usual) else usual

    def read(self) -> Settings:
        """Read every file. Raises TooManyHosts."""
        return with_hosts(self.read_without_hosts())

    def read_without_hosts(self) -> Settings:
        problems = Problems()
        options = Options()
        sources = default_sources()
        if options_path := self._find(self.options, "ibacm_opts.cfg"):
            options, sources = read_options(options_path, problems)
        assignments = None
        if address_path := self._find(self.addresses, "ibacm_addr.cfg"):
            found = read_assignments(address_path, problems, allow_ips=options.ips_in_address_file)
            assignments = found if os.path.exists(address_path) else None
        return Settings(options, assignments, Hosts(), problems.messages, sources)


def with_hosts(settings: Settings) -> Settings:
    """The same settings with the hosts file's entries, if the options call for it. Raises TooManyHosts."""
    if not settings.options.addr_preload:
        return settings
    problems = Problems()
    hosts = read_hosts(settings.options.addr_data_file, problems)
    return replace(settings, hosts=hosts, problems=settings.problems + problems.messages)
