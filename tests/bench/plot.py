"""The plot of docs/engineering/performance.md."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tests.bench.report import Row, Table, shown

COLOURS = {"ibacm": "#e69f00", "acmd": "#0072b2"}


def _bars(axes: Axes, title: str, groups: list[str], series: dict[str, list[float]], *, log: bool = False) -> None:
    width = 0.84 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = [group + (index - (len(series) - 1) / 2) * width for group in range(len(groups))]
        bars = axes.bar(places, values, width, label=name, color=COLOURS[name], log=log)
        axes.bar_label(bars, [shown(value) for value in values], fontsize=7, padding=2)
    axes.set_xticks(range(len(groups)), groups, fontsize=9)
    axes.set_title(title, fontsize=10, loc="left")
    axes.yaxis.set_visible(False)
    axes.spines[["left", "top", "right"]].set_visible(False)


def _both(side_by_side: list[Row]) -> dict[str, list[float]]:
    return {"ibacm": [row[1] for row in side_by_side], "acmd": [row[2] for row in side_by_side]}


def draw(tables: dict[str, Table], file: Path) -> None:
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    panels = figure.subplot_mosaic([["launch", "hits", "memory"]])

    growth = tables["growth"]
    sizes = [f"{nodes:,} nodes" for nodes in sorted(set(growth.column("Nodes")))]
    for axes, title, column in (
        (panels["launch"], "Cold launch of one node (s)", "Launch (s)"),
        (panels["memory"], "Memory after it (MiB)", "Memory (MiB)"),
    ):
        pairs = list(zip(growth.column("Daemon"), growth.column(column), strict=True))
        _bars(axes, title, sizes, {name: [v for who, v in pairs if who == name] for name in ("ibacm", "acmd")})

    prefix = "Hits per second, "
    rates = [row for row in tables["warm"].rows if row[0].startswith(prefix)]
    groups = [row[0].removeprefix(prefix).replace(", ", ",\n") for row in rates]
    _bars(panels["hits"], "Hits per second", groups, _both(rates))

    figure.legend(*panels["hits"].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)
