"""config: each running option, and where its value came from."""

from __future__ import annotations

from argparse import Namespace

from acmd.ctl.connection import Daemon
from acmd.ctl.layout import DOUBTFUL, QUIET, Styled, Table
from acmd.ctl.output import show, show_json
from acmd.wire.control.settings import GetConfig, RunningOption


def _source(option: RunningOption) -> Styled:
    if option.after_restart is not None:
        return Styled(f"{option.source}; {option.after_restart} after a restart", DOUBTFUL)
    return Styled(option.source, QUIET if option.source == "default" else "")


def config(daemon: Daemon, arguments: Namespace) -> int:
    options = daemon.call(GetConfig())
    if arguments.json:
        show_json(options)
    else:
        show(Table(["OPTION", "VALUE", "FROM"], [[each.name, each.value, _source(each)] for each in options]))
    return 0
