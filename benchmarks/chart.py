"""Draws the README's table of speeds as a chart, so that each figure is typed once.

python -m benchmarks.chart
"""

from __future__ import annotations

import math
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
CHART = ROOT / "docs" / "images" / "speed.svg"
TIMES = "\N{MULTIPLICATION SIGN}"
_NOT_RUN = "not run"
_COLOURS = "#0072b2", "#e69f00", "#009e73"


def read_table(page: str) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the peers' headings, and each workload's cells, from the table of workloads."""
    table = re.search(r"^\| Workload \|.*\n(?:\|.*\n)+", page, re.M)
    if not table:
        raise ValueError("The page has no table whose first column is headed Workload.")
    heading, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.split("|")[1:-1]]
        for line in table[0].splitlines()
    )
    return heading[1:], {name: cells for name, *cells in rows}


def ratio(cell: str) -> float | None:
    if cell == _NOT_RUN:
        return None
    if not re.fullmatch(rf"\d+(\.\d+)?{TIMES}", cell):
        raise ValueError(f"The cell {cell!r} is not valid. Write 1.5{TIMES} or {_NOT_RUN!r}.")
    return float(cell.removesuffix(TIMES))


def draw(peers: list[str], workloads: dict[str, list[str]]) -> Figure:
    """Bars start at 1 on a logarithmic axis, so a loss is as long as the gain that undoes it."""
    figure = Figure((8.5, 1 + 0.17 * len(workloads) * len(peers)), layout="constrained")
    panel = figure.add_subplot(xscale="log", xlabel="tfdist's speed over the peer's")
    height, ratios = 0.8 / len(peers), [1.0]
    for column, peer in enumerate(peers):
        cells = [each[column] for each in workloads.values()]
        ends = [ratio(cell) or 1 for cell in cells]
        places = [row - 0.4 + (column + 0.5) * height for row in range(len(cells))]
        bars = panel.barh(
            places, [end - 1 for end in ends], height, 1, color=_COLOURS[column], label=peer
        )
        panel.bar_label(bars, cells, padding=3, fontsize=8)
        ratios += ends
    powers = range(math.floor(math.log2(min(ratios))), math.ceil(math.log2(max(ratios))) + 1)
    panel.set_xticks([2.0**each for each in powers], [f"{2.0**each:g}{TIMES}" for each in powers])
    panel.set_xlim(min(ratios) / 1.4, max(ratios) * 1.25)
    panel.set_yticks(range(len(workloads)), list(workloads))
    panel.set_ylim(len(workloads) - 0.4, -0.6)
    panel.minorticks_off()
    panel.axvline(1, color="0.2", linewidth=1)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(peers), frameon=False)
    return figure


def main() -> None:
    figure = draw(*read_table((ROOT / "README.md").read_text()))
    # Text stays text, and the same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tfdist"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
    print(f"Wrote {CHART}.")


if __name__ == "__main__":
    main()
