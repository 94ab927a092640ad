"""A command, paired with what carries it out."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from acmd.control.call import Call
from acmd.wire.commands import Command, Item, Result


class Handler:
    """Through its constructor, the type checker holds each method to its command's reply."""

    def __init__(self, kind: type[Command[Result, Item]], run: Callable[[Any, Call[Item]], Awaitable[Result]]) -> None:
        self.kind: type[Command[Any, Any]] = kind
        self.run: Callable[[Any, Call[Any]], Awaitable[object]] = run
