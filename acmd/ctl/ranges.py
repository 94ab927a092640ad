"""Host lists as Slurm and pdsh write them: node[01-64,70],login1."""

from __future__ import annotations

import itertools
import math
import re

MAX_NAMES = 100_000
_ITEM = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def _spans(group: str) -> list[tuple[range, int]]:
    """Each run of numbers, with the width that they are padded to."""
    spans = []
    for text in group.split(","):
        match = _SPAN.fullmatch(text.strip())
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not (match and numbers):
            raise ValueError(f"[{group}] is not a list of rising ranges, such as [01-64,70]")
        spans.append((numbers, len(match[1])))
    return spans


def expand(text: str) -> list[str]:
    items, names = _ITEM.findall(text), list[str]()
    if not items or ",".join(items) != text.strip(","):
        raise ValueError(f"{text!r} is empty, or its brackets do not match")
    for item in items:
        parts = re.split(r"[\[\]]", item.strip())
        groups = [_spans(group) for group in parts[1::2]]
        if len(names) + math.prod(sum(len(numbers) for numbers, _ in group) for group in groups) > MAX_NAMES:
            raise ValueError(f"{text!r} stands for more than {MAX_NAMES} names")
        choices = [[f"{n:0{width}}" for numbers, width in group for n in numbers] for group in groups]
        for chosen in itertools.product(*choices):
            parts[1::2] = chosen
            names.append("".join(parts))
    return names
