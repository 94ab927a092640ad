"""The options that are in force, which are not always those in the files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from acmd.config.options import Effect, OptionSource, changed_options
from acmd.config.settings import Settings
from acmd.host.os import logs
from acmd.wire.control.settings import RunningOption


@dataclass(frozen=True)
class Configuration:
    """Holds the settings that the daemon started with, since some options keep those values until it restarts."""

    first: Settings
    current: Callable[[], Settings]

    def awaiting_restart(self) -> list[str]:
        return changed_options(self.first.options, self.current().options, Effect.AT_RESTART)

    def options(self) -> Iterator[RunningOption]:
        settings = self.current()
        waiting = self.awaiting_restart()
        for name, source in settings.sources.items():
            if name in waiting:
                running = self.first.sources[name]
                yield RunningOption(name, running.text, _place(running), after_restart=source.text or "unset")
            elif name == "log_level" and logs.current_level() != settings.options.log_level:
                yield RunningOption(name, str(logs.current_level()), "acmctl log-level")
            else:
                yield RunningOption(name, source.text, _place(source))


def _place(source: OptionSource) -> str:
    return f"{source.file}:{source.line}" if source.file else "default"
