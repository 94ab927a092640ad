"""Figures as Markdown tables, and their places in docs/engineering/performance.md."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

Row = tuple[str | float, ...]


def shown(cell: str | float) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if cell >= 100 or cell == int(cell) else f"{cell:.3g}"


@dataclass
class Table:
    columns: Sequence[str]
    rows: list[Row] = field(default_factory=list)

    def column(self, name: str) -> list:
        return [row[self.columns.index(name)] for row in self.rows]

    def markdown(self) -> str:
        rule = ["---" if isinstance(cell, str) else "--:" for cell in self.rows[0]]
        return "".join(f"| {' | '.join(map(shown, row))} |\n" for row in (self.columns, rule, *self.rows))


class SideBySide(Table):
    """The last column is above 1 where acmd is ahead."""

    def __init__(self) -> None:
        super().__init__(("Measure", "ibacm", "acmd", "acmd's lead"))

    def add_cost(self, measure: str, stock: float, ours: float) -> None:
        self.rows.append((measure, stock, ours, _ratio(stock, ours)))

    def add_rate(self, measure: str, stock: float, ours: float) -> None:
        self.rows.append((measure, stock, ours, _ratio(ours, stock)))


def _ratio(above: float, below: float) -> str:
    return f"{above / below:.{2 if above < 10 * below else 0}f}x" if above and below else ""


def medians(rounds: int, measure: Callable[[], Iterable[float]]) -> list[float]:
    """Measure several figures in each round; gives the median of each."""
    return [median(column) for column in zip(*(measure() for _ in range(rounds)), strict=True)]


def replace_tables(page: Path, tables: dict[str, Table]) -> None:
    text = page.read_text()
    for name, table in tables.items():
        place = re.search(rf"<!-- bench: {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if not place:
            raise LookupError(f"{page} has no place for the table {name!r}")
        text = f"{text[: place.start(1)]}\n{table.markdown()}\n{text[place.end(1) :]}"
    page.write_text(text)
