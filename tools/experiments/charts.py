"""Line and bar charts as SVG, with one colour for each product.

chart = line_chart({"Ferrule": [(1, 2e5), (32, 4e6)]}, "Depth", "IOPS", x_log=2)
Path("depth.svg").write_text(svg(chart))  # or chart.savefig("depth.png")
"""

import io
import math
from collections.abc import Callable, Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from experiments.words import count

Format = Callable[[float], str]
SIZE = (5.2, 3.5)  # inches
INK, GRID, GREY = "#24292f", "#e4e7eb", "#8c959f"
# Few colours, which differ in lightness too, so that the colour-blind can tell them apart. Each
# has a marker of its own. Products that share one never meet in a chart.
BLUE, BLACK, ORANGE, RED = "#0072b2", "#000000", "#e69f00", "#a50f15"
MARKERS = {BLUE: "o", BLACK: "D", ORANGE: "s", RED: "^"}
# A series has the colour of the first of these that its name contains, or else is orange.
COLOURS = {"ferrule-perf": BLACK, "ferrule": BLUE, "spdk": RED, "qemu": ORANGE, "uring": RED}
# Series of one product differ in these.
DASHES, HATCHES = ("-", "--", ":", "-."), ("", "////", "....", "xxxx")

matplotlib.rcParams.update(
    {
        "font.size": 9,
        "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
        "text.parse_math": False,  # a dollar sign in a name is a dollar sign
        "svg.fonttype": "none",
        "svg.hashsalt": "ferrule",  # the same figures give the same file
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "axes.edgecolor": GREY,
        "axes.labelcolor": INK,
        "text.color": INK,
        "grid.color": GRID,
        "hatch.color": "white",
    }
)


def colour(series: str) -> str:
    return next((code for product, code in COLOURS.items() if product in series.lower()), ORANGE)


def _variants(names: Sequence[str]) -> list[int]:
    """For each series, how many before it have its colour."""
    colours = [colour(name) for name in names]
    return [colours[:index].count(code) % len(DASHES) for index, code in enumerate(colours)]


def _frame(title: str, size: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
    return figure, axes


def _legend(figure: Figure, names: Sequence[str]) -> None:
    room = int(figure.get_figwidth() * 14) // (max(map(len, names)) + 7)
    columns = math.ceil(len(names) / math.ceil(len(names) / max(room, 1)))
    figure.legend(loc="lower center", ncols=columns, frameon=False)
    # Room for it. Debian 12's matplotlib is too old to place a legend "outside".
    share = (0.14 + 0.19 * math.ceil(len(names) / columns)) / figure.get_figheight()
    figure.set_layout_engine("constrained", rect=(0, share, 1, 1 - share))


def _ticks(axis: Axis, base: int | None, text: Format) -> None:
    if base == 10:
        low, high = axis.get_view_interval()
        if high / low < 3:  # too narrow to hold two round numbers
            axis.set_view_interval(low / 2, high * 2, ignore=True)
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 200 else (1,)))
    elif base:
        axis.set_major_locator(LogLocator(base, numticks=12))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))


def line_chart(
    series: Mapping[str, Sequence[tuple[float, float]]],
    x_label: str,
    y_label: str,
    *,
    title: str = "",
    x_log: int | None = None,
    y_log: int | None = None,
    x_format: Format = count,
    y_format: Format = count,
    x_ticks: Sequence[float] = (),
    steps: bool = False,
    size: tuple[float, float] = SIZE,
) -> Figure:
    """`x_log` and `y_log` are the bases of logarithmic axes. `steps` draws a histogram."""
    figure, axes = _frame(title, size)
    for (name, points), variant in zip(series.items(), _variants(list(series)), strict=True):
        xs, ys = zip(*points, strict=True)
        look = {"color": colour(name), "linestyle": DASHES[variant], "label": name}
        if steps:
            axes.step(xs, ys, where="pre", linewidth=1.4, **look)  # type: ignore[arg-type]
            axes.fill_between(xs, ys, step="pre", color=colour(name), alpha=0.12, linewidth=0)
        else:
            axes.plot(xs, ys, marker=MARKERS[colour(name)], markersize=4.5, linewidth=1.8, **look)  # type: ignore[arg-type]
    if x_log:
        axes.set_xscale("log", base=x_log)
    if y_log:
        axes.set_yscale("log", base=y_log)
    else:
        axes.set_ylim(0, axes.dataLim.ymax * 1.08 or 1)
    _ticks(axes.xaxis, x_log, x_format)
    _ticks(axes.yaxis, y_log, y_format)
    if x_ticks:
        axes.set_xticks(x_ticks)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid()
    _legend(figure, list(series))
    return figure


def bar_chart(
    series: Mapping[str, Mapping[str, float]],
    label: str,
    *,
    title: str = "",
    value_format: Format = count,
    width: float = SIZE[0],
) -> Figure:
    """Horizontal bars from zero, with their values. A series maps each category to its value."""
    categories = list(dict.fromkeys(name for values in series.values() for name in values))
    figure, axes = _frame(title, (width, 1.3 + len(categories) * (0.2 * len(series) + 0.12)))
    thickness = 1 / (len(series) + 0.6)
    variants = _variants(list(series))
    for index, (name, values) in enumerate(series.items()):
        shift = (index - (len(series) - 1) / 2) * thickness
        bars = axes.barh(
            [categories.index(category) + shift for category in values],
            list(values.values()),
            thickness * 0.9,
            color=colour(name),
            hatch=HATCHES[variants[index]],
            label=name,
        )
        axes.bar_label(bars, [value_format(value) for value in values.values()], padding=3)
    axes.set_yticks(range(len(categories)), categories)
    axes.set_ylim(len(categories) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.16)
    axes.locator_params(axis="x", nbins=5)
    _ticks(axes.xaxis, None, value_format)
    axes.set_xlabel(label)
    axes.grid(axis="x")
    _legend(figure, list(series))
    return figure


def svg(figure: Figure) -> str:
    """An <svg> element on white, which serves as a file or inside HTML."""
    text = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=blank)
    return "<svg" + text.getvalue().partition("<svg")[2]
