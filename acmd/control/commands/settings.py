"""config, reload and log-level."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from acmd.control.call import Call
from acmd.control.commands.arguments import below
from acmd.control.commands.handler import Handler
from acmd.control.configuration import Configuration
from acmd.host import logs
from acmd.wire.settings import GetConfig, LogLevel, Reload, Reloaded, RunningOption, SetLogLevel


@dataclass(frozen=True)
class SettingsCommands:
    """Show the settings, or change them."""

    configuration: Configuration
    reload_files: Callable[[], Awaitable[list[str]]]

    def handlers(self) -> list[Handler]:
        return [Handler(GetConfig, self._config), Handler(Reload, self._reload), Handler(SetLogLevel, self._log_level)]

    async def _config(self, command: GetConfig, call: Call[None]) -> tuple[RunningOption, ...]:
        return tuple(self.configuration.options())

    async def _reload(self, command: Reload, call: Call[None]) -> Reloaded:
        problems = await self.reload_files()
        return Reloaded(tuple(problems), bad_lines=len(problems) - len(self.configuration.awaiting_restart()))

    async def _log_level(self, command: SetLogLevel, call: Call[None]) -> LogLevel:
        logs.set_level(below(len(logs.LEVELS), "level", command.level))
        return LogLevel(command.level)
