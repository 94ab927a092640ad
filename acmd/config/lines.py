"""What all of ibacm's files share: words on lines, with comments, and a way to report a bad one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

MAX_LINE = 4096
MAX_LINES = 2_000_000  # the hosts file of a full subnet has a few lines for each of 48,000 ports
MAX_PROBLEMS_PER_FILE = 50

# A # starts a comment anywhere but inside an absolute path, where ibacm too takes it for part of the name.
_BEFORE_COMMENT = re.compile(r"(?:(?<!\S)/\S*|[^#])*")


class Problems:
    """What is wrong with the files, each as `file:line: cause`."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._counts: dict[Path, int] = {}

    def add(self, path: Path, line: int | None, cause: object) -> None:
        count = self._counts[path] = self._counts.get(path, 0) + 1
        if count <= MAX_PROBLEMS_PER_FILE:
            self.messages.append(f"{path}:{line}: {cause}" if line else f"{path}: {cause}")
        elif count == MAX_PROBLEMS_PER_FILE + 1:
            self.messages.append(f"{path}: further problems are not listed")


def open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def words_of(line: str) -> list[str]:
    """The words before any comment."""
    if "#" in line and (code := _BEFORE_COMMENT.match(line)):
        line = code[0]
    words = line.split()
    text = "".join(words)
    if "\ufffd" in text or "\0" in text:
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    if not text.isprintable():
        hidden = next(character for character in text if not character.isprintable())
        raise ValueError(f"this line holds the invisible character U+{ord(hidden):04X}; delete it")
    return words


def surplus(words: list[str]) -> str:
    """The message for words that follow a complete entry. The entry still counts, as it does for ibacm."""
    return f"{' '.join(words)[:80]!r} is left over and not used; put # before a comment, and one entry on a line"


def read_words(path: Path, problems: Problems) -> Iterator[tuple[int, list[str]]]:
    """The number and words of each line that has any."""
    try:
        with open_text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE or number > MAX_LINES:
                    problems.add(path, number, f"over {MAX_LINE} characters or {MAX_LINES} lines; the rest is not read")
                    return
                try:
                    if words := words_of(line):
                        yield number, words
                except ValueError as error:
                    problems.add(path, number, error)
    except OSError as error:
        problems.add(path, None, f"cannot be read: {error.strerror}")
