"""The clients of load.c."""

import json
import os
import subprocess
from pathlib import Path

from tests.lab.fabric.nodes import node_ip
from tests.lab.fabric.tools import compiled

# Clients and daemon run apart, as they would on a real node.
ON_CLIENT_CPU, ON_DAEMON_CPU = (("taskset", "-c", str(pick(os.sched_getaffinity(0)))) for pick in (min, max))

Result = dict[str, float]


def run_load(door: Path, clients: int, each: int, *, source: str | None, first: int, dests: int, stride: int) -> Result:
    """Client c's i-th request is for node `first + (c * stride + i) % dests`."""
    arguments = (f"unix:{door}", clients, each, source or "-", node_ip(first), dests, stride)
    argv = [*ON_CLIENT_CPU, compiled(Path(__file__).with_name("load.c")), *map(str, arguments)]
    return json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)


def all_right(result: Result) -> Result:
    if result["good"] != result["asked"]:
        raise RuntimeError(f"only {result['good']} of {result['asked']} replies were right")
    return result
