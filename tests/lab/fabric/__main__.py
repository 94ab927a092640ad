"""Run one command on a host of a fresh subnet."""

import argparse
import subprocess
import sys

from tests.lab.fabric.subnet import Fabric

parser = argparse.ArgumentParser(prog="python -m tests.lab.fabric", description=__doc__)
parser.add_argument("--nodes", type=int, default=8)
parser.add_argument("command", nargs="+")
arguments = parser.parse_args()
with Fabric(arguments.nodes) as fabric:
    sys.exit(subprocess.call(fabric.host(1).command(*arguments.command)))
