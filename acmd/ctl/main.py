"""The `acmctl` command. No traceback reaches a user: each failure is one line, with an exit status."""

from __future__ import annotations

import os
import signal
import sys
from importlib import import_module

from acmd.ctl.arguments import parse
from acmd.ctl.connection import Daemon
from acmd.ctl.output import complain
from acmd.wire.control.protocol import ControlError, Refusal

# The module that has each command's function. Only one is loaded: health checks run on every node, all day.
COMMANDS = {
    "status": "status",
    "resolve": "lookup",
    "explain": "lookup",
    "ping": "lookup",
    "history": "history",
    "cache": "listing",
    "slow": "cache",
    "verify": "cache",
    "check": "check",
    "top": "top",
    "metrics": "status",
    "config": "status",
    "doctor": "doctor",
    "flush": "cache",
    "warm": "cache",
    "reload": "status",
    "log-level": "status",
}


def main(argv: list[str] | None = None) -> int:
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  # closed by a script that wants only the status
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names may be in any script
    arguments = parse(argv)
    try:
        module = import_module(f"acmd.ctl.{COMMANDS[arguments.command]}")
        run = getattr(module, arguments.command.replace("-", "_"))
        code = int(run(Daemon(arguments.run_dir), arguments))
        sys.stdout.flush()
    except ControlError as error:
        complain(str(error))
        return 2 if error.kind is Refusal.USAGE else 1
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # an exit would wait for the threads of a range
        signal.raise_signal(signal.SIGINT)
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if not isinstance(error, BrokenPipeError):
            complain(f"cannot write the output: {error.strerror}")
        return 1
    return code
