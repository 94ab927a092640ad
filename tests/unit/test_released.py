"""What scripts may rely on from each release: the commands' flags and `--json` keys, and the metrics.

released.json lists what each release added, as recorded from that release on the simulated subnet. Nothing may leave
it. At a release, `python -m tests.unit.test_released` adds that release's entry.
"""

import argparse
import json
import re
import tempfile
import textwrap
from dataclasses import fields
from pathlib import Path

import pytest

from acmd import __version__, arguments
from acmd.client import AcmError, Client
from acmd.ctl import arguments as ctl_arguments
from acmd.wire.control.entries import Difference, PathEntry, SlowPeer
from acmd.wire.control.status import KernelCounts
from tests.demo import simulated_daemon
from tests.unit.test_commands import run

RECORD = Path(__file__).with_name("released.json")
RELEASED = json.loads(RECORD.read_text())
# In this order, since the later commands show what the earlier ones leave behind.
COMMANDS = [
    "resolve 198.18.0.7 lid:999",
    "explain 198.18.0.8",
    "explain 198.18.0.8 lid:999",
    "ping 198.18.0.7 lid:999",
    "status",
    "history",
    "cache",
    "slow",
    "verify",
    "check",
    "top -d 0.1",
    "metrics",
    "config",
    "doctor --table 198.18.0.7",
    "warm",
    "flush",
    "reload",
    "log-level",
]
_TYPES = {bool: "bool", int: "number", float: "number", str: "text"}


def keys_in(value, path=""):
    """The way to each value, with its type. A key that was null in a release may have any type today."""
    if isinstance(value, list):
        found = {each for inner in value for each in keys_in(inner, f"{path}[]")}
    elif isinstance(value, dict):
        found = {each for name, inner in value.items() for each in keys_in(inner, f"{path}.{name}")}
    else:
        found = set() if value is None else {f"{path}: {_TYPES[type(value)]}"}
    return found | {path}


def flags_of(parser, command):
    """With the values that each is limited to, and those of the subcommands."""
    found = {command: set()}
    for action in parser._actions:
        found[command].update(set(action.option_strings) - {"-h", "--help"})
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags_of(inner, f"{command} {name}")
        else:
            found[command].update(f"{action.dest}={choice}" for choice in action.choices or ())
    return found


def survey():
    """Today's flags, keys and metrics, under the headings of released.json."""
    flags = flags_of(arguments.build_parser(), "acmd") | flags_of(ctl_arguments.build_parser(), "acmctl")
    found = {f"flags of {command}": names for command, names in flags.items()}
    with tempfile.TemporaryDirectory(prefix="acmd-") as folder:
        # The daemon has a problem, a client and a failed lookup, so that no list is empty.
        Path(folder, "ibacm_opts.cfg").write_text("retrys 3\ntimeout 1500\n")
        with simulated_daemon(folder), Client(Path(folder, "ibacm-unix.sock")) as acm:
            acm.resolve("198.18.0.7")
            with pytest.raises(AcmError):
                acm.resolve("198.18.3.250")
            for command in COMMANDS:
                shown = run("acmctl", "--run-dir", folder, *command.split(), "--json").stdout
                found[f"keys of {command}"] = keys_in(json.loads(shown))
            metrics = run("acmctl", "--run-dir", folder, "metrics").stdout
    found["metrics"] = set(re.findall(r"^# TYPE (.*)", metrics, re.MULTILINE))
    without_values = re.sub(r'=".*?"', "", metrics)
    found["labels of metrics"] = set(re.findall(r"^\w+{.*}", without_values, re.MULTILINE))
    return found


@pytest.fixture(scope="module")
def today():
    return survey()


@pytest.mark.parametrize("version", RELEASED)
def test_no_flag_key_or_metric_is_lost(today, version):
    lost = [
        f"{heading}: {name}" for heading, names in RELEASED[version].items() for name in set(names) - today[heading]
    ]
    assert lost == []


def test_no_key_that_the_simulation_leaves_empty_is_lost():
    assert {each.name for each in fields(KernelCounts)} >= {"answered", "refused", "overflows"}
    assert issubclass(Difference, PathEntry) and "sa_path" in {each.name for each in fields(Difference)}
    assert issubclass(SlowPeer, PathEntry) and "usual_gbps" in {each.name for each in fields(SlowPeer)}


def record():
    added = {}
    for heading, names in survey().items():
        known = {name for release in RELEASED.values() for name in release.get(heading, ())}
        # A bare key need not be listed where another entry goes through it.
        implied = {name[: mark.start()] for name in names for mark in re.finditer(r"[.:\[]", name)}
        if new := names - known - implied:
            added[heading] = sorted(new)
    text = json.dumps(RELEASED | {__version__: added}, indent=2)
    RECORD.write_text(re.sub(r"(?<=\[\n)( {6}.*\n)+", fill_lines, text) + "\n")


def fill_lines(match):
    """Puts as many entries on a line as fit. No-break spaces keep each entry whole."""
    entries = " ".join(line.strip().replace(" ", "\xa0") for line in match[0].splitlines())
    return textwrap.indent(textwrap.fill(entries, 112, break_on_hyphens=False), " " * 6).replace("\xa0", " ") + "\n"


if __name__ == "__main__":
    record()
