"""Text for operators: a trouble with its remedy, and text from strangers made safe to show."""

from __future__ import annotations

from typing import NamedTuple

# A trouble that was seen once, and leaves no state to look at, stays a warning for this long.
RECENT_S = 900.0


class Trouble(NamedTuple):
    """What is wrong, and what an operator can do about it."""

    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause

    def of(self, subject: str) -> Trouble:
        """The same trouble, with the name of the port or other thing that has it in front."""
        return Trouble(f"{subject}: {self.cause}", self.remedy)


def printable(text: str) -> str:
    """Control characters become escapes, so that text cannot forge a log line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
