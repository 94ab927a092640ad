"""What scripts may rely on from 0.1.0: each command's flags and `--json` keys, and the metrics.

released.json was recorded from that release, on the simulated subnet. Nothing may leave it.
"""

import argparse
import json
import re
from dataclasses import fields
from pathlib import Path

import pytest

from acmd import arguments
from acmd.client import Client
from acmd.ctl import arguments as ctl_arguments
from acmd.wire.control.entries import Difference, PathEntry
from acmd.wire.control.status import KernelCounts
from tests.demo import simulated_daemon
from tests.unit.test_commands import run

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
_TYPES = {bool: "bool", int: "number", float: "number", str: "text"}


def keys_in(value, path=""):
    """The way to each value that is not null, with its type."""
    if isinstance(value, dict):
        return {each for name, inner in value.items() for each in keys_in(inner, f"{path}.{name}")}
    if isinstance(value, list):
        return {each for inner in value for each in keys_in(inner, f"{path}[]")}
    return set() if value is None else {f"{path}: {_TYPES[type(value)]}"}


@pytest.fixture
def busy_daemon(short_dir, monkeypatch):
    """It has a client and a problem, so that no list is empty."""
    monkeypatch.setenv("ACMD_RUN_DIR", str(short_dir))
    (short_dir / "ibacm_opts.cfg").write_text("retrys 3\n")
    with simulated_daemon(short_dir), Client(short_dir / "ibacm-unix.sock") as acm:
        acm.resolve("198.18.0.7")
        yield


def test_no_key_or_metric_is_lost(busy_daemon):
    for command, keys in RELEASED["keys"].items():
        shown = json.loads(run("acmctl", *command.split(), "--json").stdout)
        assert set(keys) - keys_in(shown) == set(), command
    assert set(RELEASED["metrics"]) - set(re.findall(r"^# TYPE (.*)", run("acmctl", "metrics").stdout, re.M)) == set()


def test_no_key_that_the_simulation_leaves_empty_is_lost():
    assert {each.name for each in fields(KernelCounts)} >= {"answered", "refused", "overflows"}
    assert issubclass(Difference, PathEntry) and "sa_path" in {each.name for each in fields(Difference)}


def test_no_flag_is_lost():
    found = flags_of(arguments.build_parser(), "acmd") | flags_of(ctl_arguments.build_parser(), "acmctl")
    for command, flags in RELEASED["flags"].items():
        assert set(flags) - found[command] == set(), command


def flags_of(parser, command):
    """With the values that each is limited to, and those of the subcommands."""
    found = {command: set()}
    for action in parser._actions:
        found[command].update(action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags_of(inner, f"{command} {name}")
        else:
            found[command].update(f"{action.dest}={choice}" for choice in action.choices or ())
    return found
