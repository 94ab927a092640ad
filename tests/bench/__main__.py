"""Run benchmarks and print their figures as Markdown. A full run also rewrites the docs' tables and plot."""

import argparse
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from tests.bench import (
    commands,
    comparison,
    full_subnet,
    interfaces,
    jobs,
    kernel,
    model,
    model_arp,
    model_daemons,
    model_days,
    neighbours,
    plot,
    sa_load,
    scale,
)
from tests.bench.report import Table, replace_tables
from tests.lab.fabric.subnet import CHECKOUT
from tests.lab.fabric.tools import why_unavailable

PAGE = CHECKOUT / "docs/engineering/performance.md"
MODEL_PAGE = CHECKOUT / "docs/engineering/model.md"
MODELLED = model_arp.whole_launches, model.launches, model.ordinary, model_days.random_days, model_daemons.agreement


def machine() -> Table:
    """Where this runs."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    query = ["dpkg-query", "--show", "--showformat=${Package} ${Version}, ", "ibacm", "opensm"]
    rows = [
        ("Processor", f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"),
        ("Software", f"{subprocess.check_output(query, text=True)}Python {platform.python_version()}"),
    ]
    return Table(("Machine", "Description"), rows)


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        machine,
        *MODELLED,
        kernel.netlink,
        neighbours.addresses,
        neighbours.neighbour_events,
        comparison.launch,
        comparison.relaunch,
        jobs.later,
        jobs.echo_cpu,
        comparison.few,
        comparison.warm,
        comparison.clients,
        scale.growth,
        scale.together,
        full_subnet.full,
        full_subnet.partitions,
        interfaces.interfaces,
        commands.commands,
        sa_load.costs,
    )
}


def main() -> str | None:
    listing = "".join(f"\n  {name:18}{scenario.__doc__.splitlines()[0]}" for name, scenario in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench",
        description=__doc__,
        epilog=f"scenarios:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenario", nargs="*", help="all by default")
    chosen = parser.parse_args().scenario
    if unknown := [name for name in chosen if name not in SCENARIOS]:
        parser.error(f"no scenario {unknown[0]}; there are: {', '.join(SCENARIOS)}")
    if reason := why_unavailable():
        return reason
    tables = {}
    for name in chosen or SCENARIOS:
        tables[name] = SCENARIOS[name]()
        print(f"### {name}\n\n{tables[name].markdown()}", flush=True)
    if not chosen:
        modelled = {scenario.__name__ for scenario in MODELLED}
        replace_tables(MODEL_PAGE, {name: table for name, table in tables.items() if name in modelled})
        replace_tables(PAGE, {name: table for name, table in tables.items() if name not in modelled})
        plot.draw(tables, PAGE.with_suffix(".png"))
        print(f"Rewrote the tables and the plot of {PAGE.relative_to(CHECKOUT)}, and those of {MODEL_PAGE.name}.")
    return None


if __name__ == "__main__":
    sys.exit(main())
