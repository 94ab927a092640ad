"""The `acmctl` command. No traceback reaches a user: each failure is one line, with an exit status."""

from __future__ import annotations

import os
import signal
import sys

from acmd.ctl import cache, changes, check, config, doctor, history, lookup, ping, status, top
from acmd.ctl.arguments import parse
from acmd.ctl.connection import Daemon
from acmd.ctl.output import complain
from acmd.wire.control import ControlError, Refusal

COMMANDS = {
    "status": status.status,
    "resolve": lookup.resolve,
    "explain": lookup.explain,
    "ping": ping.ping,
    "history": history.history,
    "cache": cache.cache,
    "verify": cache.verify,
    "check": check.check,
    "top": top.top,
    "metrics": status.metrics,
    "config": config.config,
    "doctor": doctor.doctor,
    "flush": changes.flush,
    "warm": changes.warm,
    "reload": changes.reload,
    "log-level": changes.log_level,
}


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        code = int(COMMANDS[arguments.command](Daemon(arguments.run_dir), arguments))
        sys.stdout.flush()
    except ControlError as error:
        complain(str(error))
        return 2 if error.kind is Refusal.USAGE else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if not isinstance(error, BrokenPipeError):
            complain(f"cannot write the output: {error.strerror}")
        return 1
    return code
