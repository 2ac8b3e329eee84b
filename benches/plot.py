"""plot.py TABLES NAME.svg: draws the benchmark NAME from a file with its Markdown tables.

The tables are the record, so a plot can show nothing that its table does not.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MICROSECONDS = {"ns": 1e-3, "µs": 1.0, "ms": 1e3}

Table = list[dict[str, str]]


@dataclass
class Panel:
    """A group of bars for each label, with a bar for each series."""

    title: str
    unit: str
    labels: list[str]
    series: dict[str, list[float]]
    is_log: bool = False


def split_row(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def parse_table(headings: list[str], lines: list[str]) -> Table:
    """An empty cell repeats the one above it."""
    table: Table = []
    above: dict[str, str] = {}
    for line in lines:
        row = {}
        for heading, cell in zip(headings, split_row(line)):
            row[heading] = cell or above.get(heading, "")
        table.append(row)
        above = row
    return table


def tables(text: str, prefix: str) -> list[Table]:
    """The tables in which some column's heading starts with `prefix`."""
    found = []
    for block in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        heading_line, _rule, *lines = block.splitlines()
        headings = split_row(heading_line)
        if any(heading.startswith(prefix) for heading in headings):
            found.append(parse_table(headings, lines))
    if not found:
        sys.exit(f"no table has a column `{prefix}`")
    return found


def number(cell: str) -> float:
    """The cell's first figure; a time is in microseconds."""
    figure, unit = re.findall(r"(\d[\d,]*\.?\d*) ?([nµm]s\b)?", cell)[0]
    return float(figure.replace(",", "")) * MICROSECONDS.get(unit, 1.0)


def columns(table: Table, *names: str) -> dict[str, list[float]]:
    return {name: [number(row[name]) for row in table] for name in names}


def solver(text: str) -> list[Panel]:
    (table,) = tables(text, "First call")
    labels = [f"{row['GPUs asked']} of {row['Machine']}" for row in table]
    series = columns(table, "Loaded", "First call", "First call, new process", "NVIDIA")
    return [Panel("Choosing a set", "µs, less is better", labels, series, is_log=True)]


def scheduler(text: str) -> list[Panel]:
    (cycles,) = tables(text, "Cycle")
    (gangs,) = tables(text, "1,024 GPUs as")
    kinds = [row["Cycle"].replace("; ", ";\n") for row in cycles]
    shapes = [f"{row['1,024 GPUs as']}, {row['Free GPUs']}" for row in gangs]
    return [
        Panel("One placement", "µs", kinds, columns(cycles, "125 nodes", "12,500 nodes")),
        Panel("A gang of 1,024 GPUs", "µs", shapes, columns(gangs, "First of its kind", "Later")),
    ]


def by_rule(table: Table, column: str) -> dict[str, list[float]]:
    series: dict[str, list[float]] = {}
    for row in table:
        series.setdefault(row["Rule"], []).append(number(row[column]))
    return series


def quality(text: str) -> list[Panel]:
    (within,) = tables(text, "p95 wait")
    (between,) = tables(text, "Narrower or wider")
    loads = list(dict.fromkeys(f"{row['Nodes']}, load {row['Load']}" for row in within))
    sites = list(dict.fromkeys(f"{row['Cluster']}: {row['Jobs']}" for row in between))
    percent = "%, less is better"
    return [
        Panel("Simulated jobs with a worse set", percent, loads, by_rule(within, "Worse set")),
        Panel("Their mean wait", "minutes, less is better", loads, by_rule(within, "Mean wait")),
        Panel("Jobs narrower or wider", percent, sites, by_rule(between, "Narrower or wider")),
    ]


def service(text: str) -> list[Panel]:
    rows = [row for table in tables(text, "p99") for row in table]
    labels = [f"{row['Store']}: {row['Load'].strip('`')}" for row in rows]
    return [
        Panel("Throughput", "more is better", labels, columns(rows, "Requests a second")),
        Panel("Latency", "µs, less is better", labels, columns(rows, "p50", "p99")),
    ]


def jobs(text: str) -> list[Panel]:
    (table,) = tables(text, "Beside Slurm")
    loads = list(dict.fromkeys(row["Load"] for row in table))
    series: dict[str, list[float]] = {}
    for row in table:
        series.setdefault(row["Scheduler"], []).append(number(row["Seconds"]))
    return [Panel("1,000 jobs on 8 GPUs", "seconds, less is better", loads, series, is_log=True)]


def collectives(text: str) -> list[Panel]:
    panels = []
    for table in tables(text, "2 ranks") + tables(text, "8 ranks on"):
        title, *sizes = table[0]
        times = {row[title]: row for row in table if row[title].endswith(", µs")}
        series = {
            name.removesuffix(", µs"): [number(row[size]) for size in sizes]
            for name, row in times.items()
        }
        unit = "µs, less is better"
        panels.append(Panel(f"Allreduce, {title}", unit, sizes, series, is_log=True))
    return panels


def kubernetes(text: str) -> list[Panel]:
    (table,) = tables(text, "kube-scheduler")
    labels = [row["kube-scheduler"] for row in table]
    series = columns(table, "Pods a second")
    return [Panel("kube-scheduler at 1,000 nodes", "more is better", labels, series)]


def yarn(text: str) -> list[Panel]:
    (table,) = tables(text, "Hadoop's plugin")
    labels = [f"{row['GPUs']} GPUs: {row['Call'].lower()}" for row in table]
    series = columns(table, "Tightknit", "Hadoop's plugin")
    return [Panel("A NodeManager's calls", "µs, less is better", labels, series, is_log=True)]


PLOTS: dict[str, Callable[[str], list[Panel]]] = {
    plot.__name__: plot
    for plot in (solver, scheduler, quality, service, jobs, collectives, kubernetes, yarn)
}


def bar_label(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def draw(axes: Axes, panel: Panel) -> None:
    height = 0.8 / len(panel.series)
    for index, (name, values) in enumerate(panel.series.items()):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(values))]
        bars = axes.barh(places, values, height, label=name, log=panel.is_log)
        axes.bar_label(bars, [bar_label(value) for value in values], padding=2)
    axes.set_yticks(range(len(panel.labels)), panel.labels)
    axes.set_ylim(len(panel.labels) - 0.5, -0.5)
    axes.set_title(panel.title, loc="left", fontweight="bold")
    axes.set_xlabel(panel.unit + (", on a log scale" if panel.is_log else ""))
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def main() -> None:
    source, picture = map(Path, sys.argv[1:])
    panels = PLOTS[picture.stem](source.read_text())
    heights = [0.9 + len(panel.labels) * (0.15 + 0.13 * len(panel.series)) for panel in panels]
    # Text stays text, and the same tables give the same file.
    with rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        grid = figure.add_gridspec(len(panels), height_ratios=heights)
        for index, panel in enumerate(panels):
            draw(figure.add_subplot(grid[index]), panel)
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
