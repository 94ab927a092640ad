"""Waiting for a condition, with a bound."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(condition: Callable[[], T], what: str, seconds: float = 30, every_s: float = 0.02) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what} after {seconds} s")
        time.sleep(every_s)
    return value


def becomes(observe: Callable[[], T], expected: T, seconds: float = 10) -> None:
    """Assert that what is observed becomes `expected` in time."""
    deadline = time.monotonic() + seconds
    while (seen := observe()) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert seen == expected, f"after {seconds} s\n     saw {seen}\nexpected {expected}"
    assert time.monotonic() < deadline + 0.5, f"right only after more than {seconds} s"


def timed(action: Callable[[], T]) -> tuple[T, float]:
    """The action's result, and the seconds that it took."""
    begun = time.monotonic()
    return action(), time.monotonic() - begun


def stays(observe: Callable[[], T], expected: T, seconds: float) -> None:
    """Assert that what is observed is `expected` throughout."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert (seen := observe()) == expected, f"\n     saw {seen}\nexpected {expected}"
        time.sleep(0.05)


def within(seconds: float, action: Callable[[], T]) -> T:
    """The action's result, which must come in time."""
    result, taken = timed(action)
    assert taken < seconds, f"took {taken:.1f} s, and may take {seconds} s"
    return result
