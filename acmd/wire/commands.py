"""What the requests of the control protocol share. Each stands beside its reply, so acmctl loads only what it uses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, get_args

Result = TypeVar("Result")
Item = TypeVar("Item")
Destinations: TypeAlias = str | tuple[str, ...] | None  # None: all


@dataclass(frozen=True)
class Command(Generic[Result, Item]):
    """A request names the type of its result, and of the items that come before it."""

    name: ClassVar[str]
    root_only: ClassVar[bool] = False

    @classmethod
    def reply_types(cls) -> tuple[Any, ...]:
        """Those of the result and of an item."""
        return get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
