"""Results from many rails and partitions, made to fit on one screen.

What went wrong is said once, with all the places where it did. The rest is a matrix with a column for each local port.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from acmd.ctl import units
from acmd.ctl.output import Table

SCREEN_ROWS = 20  # A longer list, from several ports, is shown as a matrix.
_MOST_SUBJECTS_NAMED = 8
_NUMBERED = re.compile(r"(.*?)([0-9]+)(/[0-9]+)")

What = TypeVar("What", bound=Hashable)


def _numbered(ports: Sequence[str]) -> tuple[str, list[int], str] | None:
    """If the ports' names differ only in the adapter's number: what comes before it, the numbers, and what follows."""
    matches = [match for port in ports if (match := _NUMBERED.fullmatch(port)) and str(int(match[2])) == match[2]]
    if len(ports) < 2 or len(matches) < len(ports) or len({(match[1], match[3]) for match in matches}) > 1:
        return None
    return matches[0][1], [int(match[2]) for match in matches], matches[0][3]


def port_list(ports: Sequence[str]) -> str:
    """As `check --ports` takes it: mlx5_[0-3,5]/1."""
    if not (numbered := _numbered(ports)):
        return ",".join(ports)
    before, numbers, after = numbered
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{before}[{','.join(spans)}]{after}"


class Cases(NamedTuple):
    """Each of these subjects, from each of these local ports, in each of these partitions."""

    subjects: list[str]
    ports: list[str]
    pkeys: list[int]

    def __str__(self) -> str:
        subjects = ", ".join(self.subjects[:_MOST_SUBJECTS_NAMED])
        if (more := len(self.subjects) - _MOST_SUBJECTS_NAMED) > 0:
            subjects += f" and {more} more"
        ports = port_list(self.ports)
        pkeys = ",".join(units.pkey(pkey) or "" for pkey in self.pkeys)
        parts = [subjects, f"from {ports}" if subjects and ports else ports, f"in {pkeys}" if pkeys else ""]
        return " ".join(filter(None, parts))


class Alike(Generic[What]):
    """Collects results, and gives each once for as many cases as have it in common."""

    def __init__(self) -> None:
        self._pkeys: defaultdict[tuple[What, str | None, str | None], list[int]] = defaultdict(list)

    def add(self, what: What, subject: str | None, port: str | None, pkey: int | None) -> None:
        pkeys = self._pkeys[what, subject, port]
        if pkey and pkey not in pkeys:
            pkeys.append(pkey)

    def groups(self) -> list[tuple[What, Cases]]:
        ports: defaultdict[tuple[What, str | None, tuple[int, ...]], list[str]] = defaultdict(list)
        for (what, subject, port), pkeys in self._pkeys.items():
            ports[what, subject, tuple(pkeys)] += filter(None, [port])
        subjects: defaultdict[tuple[What, tuple[str, ...], tuple[int, ...]], list[str]] = defaultdict(list)
        for (what, subject, its_pkeys), its_ports in ports.items():
            subjects[what, tuple(its_ports), its_pkeys] += filter(None, [subject])
        return [(key[0], Cases(names, list(key[1]), list(key[2]))) for key, names in subjects.items()]


def matrix(heading: str, ports: Sequence[str], rows: Iterable[tuple[str, Mapping[str, object]]]) -> Table:
    """Each row has a title, and a cell for some of the ports. Where it can, a column is headed by a number alone."""
    ports = sorted(ports, key=lambda port: (len(port), port))
    headings = list(ports)
    if numbered := _numbered(ports):
        before, numbers, after = numbered
        heading = f"{heading} \\ {before}N{after}"
        headings = list(map(str, numbers))
    return Table([heading, *headings], [[title, *map(cells.get, ports)] for title, cells in rows])
