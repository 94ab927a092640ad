"""Waiting for a condition, with a bound. Seconds are those of the hosts' clock."""

import time
from collections.abc import Callable
from typing import TypeVar

from tests.lab.clock import hurried, now

T = TypeVar("T")


def wait_for(condition: Callable[[], T], what: str, seconds: float = 30, every_s: float = 0.02) -> T:
    """The condition's first true value."""
    deadline = now() + seconds
    while not (value := condition()):
        if now() > deadline:
            raise TimeoutError(f"gave up waiting for {what} after {seconds} s")
        time.sleep(every_s)
    return value


def becomes(observe: Callable[[], T], expected: T, seconds: float = 10) -> None:
    """Assert that what is observed becomes `expected` in time."""
    deadline = now() + seconds
    while (seen := observe()) != expected and now() < deadline:
        time.sleep(0.1)
    assert seen == expected, f"after {seconds} s\n     saw {seen}\nexpected {expected}"
    assert now() < deadline + 0.5, f"right only after more than {seconds} s"


def becomes_in_a_hurry(observe: Callable[[], T], expected: T, seconds: float = 10) -> None:
    """For a change that a daemon finds only as its entries age."""
    with hurried():
        becomes(observe, expected, seconds)


def timed(action: Callable[[], T]) -> tuple[T, float]:
    """The action's result, and the seconds that it took."""
    begun = now()
    return action(), now() - begun


def stays(observe: Callable[[], T], expected: T, seconds: float) -> None:
    """Assert that what is observed is `expected` throughout."""
    deadline = now() + seconds
    while now() < deadline:
        assert (seen := observe()) == expected, f"\n     saw {seen}\nexpected {expected}"
        time.sleep(0.05)


def within(seconds: float, action: Callable[[], T]) -> T:
    """The action's result, which must come in time."""
    result, taken = timed(action)
    assert taken < seconds, f"took {taken:.1f} s, and may take {seconds} s"
    return result
