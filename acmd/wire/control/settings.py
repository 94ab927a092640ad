"""Showing and changing the settings. Field names are the keys of `acmctl --json`: never rename one."""

from __future__ import annotations

from dataclasses import dataclass

from acmd.wire.control.protocol import Command


@dataclass(frozen=True)
class RunningOption:
    name: str
    value: str | None  # as it was written; None if it is unset
    source: str
    after_restart: str | None = None  # what the file says now, if that is not in force yet


@dataclass(frozen=True)
class Reloaded:
    problems: tuple[str, ...]
    bad_lines: int = 0  # those problems that are not just a change which awaits a restart


@dataclass(frozen=True)
class LogLevel:
    level: int


class GetConfig(Command[tuple[RunningOption, ...], None]):
    name = "config"


class Reload(Command[Reloaded, None]):
    name = "reload"
    root_only = True


@dataclass(frozen=True)
class SetLogLevel(Command[LogLevel, None]):
    name = "log-level"
    root_only = True
    level: int
