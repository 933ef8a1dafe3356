"""The results as one HTML page that needs no other file."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from experiments.charts import svg
from experiments.figures import LATENCIES, METRICS, Json, Measured, Metric, plot
from experiments.verdict import verdict

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STATUSES = ("done", "skipped", "failed", "unfinished")
EMULATED = (
    "Emulated: this host has no usable KVM, so these figures show the speed of QEMU's emulator "
    "and say nothing of either disk. For real ones, run with access to /dev/kvm."
)


class Markup(str):
    """HTML that is ready. Anything else that goes into a tag is escaped."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    inside = "".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in children)
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(v)}"' for key, v in attributes.items())
    return Markup(f"<{name}{pairs}>{inside}</{name}>" + "\n" * (name in ("tr", "div", "section")))


def _table(head: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Markup:
    lines = [tag("tr", *(tag("th", cell) for cell in head))] if head else []
    lines += [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", *lines, class_=kind), class_="scroll")


def _notice(status: str, text: str, what: str = "") -> Markup:
    label = tag("b", f"{status.capitalize()}{f' ({what})' if what else ''}: ")
    return tag("p", label, text, class_=f"notice {status}")


def _cell(metric: Metric, run: Json) -> Markup:
    if not run["rounds"]:
        return tag("span", run["status"], class_="quiet")
    figure = metric.of(run)
    quartiles = f" {metric.text(figure.low)} to {metric.text(figure.high)}"
    return tag(
        "span", metric.text(figure.median), tag("small", quartiles * (len(run["rounds"]) > 1))
    )


def _comparison(panel: Json, measured: Measured, runs: list[Json]) -> Markup:
    """The first plot's metric, and the first series' ratio to each of the others."""
    metric = METRICS[panel["plots"][0]]
    cells = {(point["series"], point["x"]): runs[point["run"]] for point in panel["points"]}
    ours = panel["points"][0]["series"]
    rivals = [name for name in measured if name != ours and ours in measured]
    rows = []
    for x in dict.fromkeys(x for name, x in cells if x in measured.get(name, {})):
        row: list[object] = [x, *(_cell(metric, cells[name, x]) for name in measured)]
        for rival in rivals:
            pair = [metric.of(cells[n, x]).median for n in (ours, rival) if x in measured[n]]
            row.append(f"{pair[0] / pair[1]:.2f}" if len(pair) == 2 and pair[1] else "")
        rows.append(row)
    ratios = [tag("span", ours, Markup("<br>"), f"÷ {rival}") for rival in rivals]
    return _table(
        [f"{metric.label} by {panel['axis'].lower()}", *measured, *ratios], rows, "figures"
    )


def _all_figures(axis: str, measured: Measured) -> Markup:
    metrics = [METRICS["iops"], METRICS["mib_per_second"], *LATENCIES.values()]
    several = any(len(points) > 1 for points in measured.values())
    rows = []
    for name, points in measured.items():
        for x, run in points.items():
            known = metrics if "latency_ns" in run["rounds"][0] else metrics[:2]
            figures = [metric.text(metric.of(run).median) for metric in known]
            rows.append([name, *[x] * several, *figures, *[""] * (len(metrics) - len(known))])
    labels = (metric.label.removesuffix(" latency") for metric in metrics)
    return _table(["", *[axis] * several, *labels], rows, "figures")


def _commands(runs: Iterable[Json]) -> list[Markup]:
    """A command that sets things up is shown once, until another takes its place."""
    blocks: list[Markup] = []
    shown: list[str] = []
    for run in (run for run in runs if run["commands"]):
        *before, command = run["commands"]
        blocks.append(tag("pre", "\n".join([*before * (before != shown), command])))
        shown = before
    return blocks


def _omissions(panels: list[Json], runs: list[Json]) -> list[Markup]:
    """One notice for each reason, which names the series or else the loads that it struck."""
    points = [(p["series"], runs[p["run"]]) for panel in panels for p in panel["points"]]
    notices = []
    for status, reason in dict.fromkeys((r["status"], r["reason"]) for _, r in points):
        struck = [(name, r) for name, r in points if (r["status"], r["reason"]) == (status, reason)]
        if status == "done":
            continue
        series = dict.fromkeys(name for name, _ in struck)
        loads = dict.fromkeys(run["job"]["load"]["title"] for _, run in struck)
        parts = [", ".join(series)] * (len(series) < len({name for name, _ in points}))
        parts += [", ".join(loads)] * (
            len(loads) < len({r["job"]["load"]["title"] for _, r in points})
        )
        notices.append(_notice(status, reason, "; ".join(parts)))
    return notices


def _panel(panel: Json, runs: list[Json]) -> list[Markup]:
    own = [runs[point["run"]] for point in panel["points"]]
    measured: Measured = {}
    for point, run in zip(panel["points"], own, strict=True):
        if run["rounds"]:
            measured.setdefault(point["series"], {})[point["x"]] = run
    parts, folded = [], []
    if measured:
        suffix = " (emulated)" if any(run["emulated"] for run in own) else ""
        plots = [
            Markup(svg(plot(kind, panel["axis"], measured, suffix))) for kind in panel["plots"]
        ]
        parts += [tag("h4", panel["title"], suffix), tag("div", *plots, class_="plots")]
        if panel["plots"][0] in METRICS:
            parts.append(_comparison(panel, measured, runs))
            folded.append(("All figures", [_all_figures(panel["axis"], measured)]))
        else:
            parts.append(_all_figures(panel["axis"], measured))
    if commands := _commands(own):
        folded.append(("Commands" if measured else f"Commands of {panel['title']}", commands))
    return parts + [tag("details", tag("summary", title), *body) for title, body in folded]


def _experiment(experiment: Json, results: Json) -> Markup:
    runs = results["runs"]
    parts = [tag("h2", experiment["title"]), tag("p", experiment["about"], class_="about")]
    parts += [_notice("skipped", reason) for reason in experiment["skipped"]]
    for index, storage in enumerate(results["storage"]):
        if not (panels := [panel for panel in experiment["panels"] if panel["storage"] == index]):
            continue
        own = [runs[point["run"]] for panel in panels for point in panel["points"]]
        disks = storage["disks"][: max(run["job"]["disks"] for run in own)]
        sources = ", ".join(disk["source"] for disk in disks)
        parts.append(tag("h3", storage["title"], " ", tag("code", sources)))
        if any(run["emulated"] for run in own):
            parts.append(tag("p", EMULATED, class_="notice caution"))
        parts += _omissions(panels, runs)
        parts += [part for panel in panels for part in _panel(panel, runs)]
    return tag("section", *parts, id=experiment["name"])


def _verdict(results: Json) -> Markup:
    parts = [tag("h2", "Verdict")]
    for heading, lines in verdict(results).items():
        parts += [tag("h3", heading), tag("ul", *(tag("li", line) for line in lines))]
    return tag("section", *parts, id="verdict")


def _overview(results: Json) -> Markup:
    rows = []
    for experiment in results["experiments"]:
        row: list[object] = [tag("a", experiment["title"], href=f"#{experiment['name']}")]
        for index in range(len(results["storage"])):
            panels = [panel for panel in experiment["panels"] if panel["storage"] == index]
            runs = [results["runs"][point["run"]] for panel in panels for point in panel["points"]]
            counts = Counter(run["status"] for run in runs)
            badges = [
                tag("span", f"{counts[s]} {s}", class_=f"badge {s}") for s in STATUSES if counts[s]
            ]
            row.append(tag("span", *(badges or [tag("span", "skipped", class_="badge skipped")])))
        rows.append(row)
    return _table(["Measurements", *(storage["title"] for storage in results["storage"])], rows)


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _setup(results: Json) -> Markup:
    settings = results["settings"]
    method = {
        "Command": tag("code", results["command"]),
        "Cores": ", ".join(map(str, settings["cpus"])) + "; work for one core runs on the first",
        "Rounds": f"{settings['rounds']} of {settings['seconds']:g} s, each after "
        f"{settings['warmup']:g} s of warm-up. Figures are medians, with quartiles in small type",
        "Writes": "allowed" if settings["allow_writes"] else "not allowed",
    }
    disks = [
        [
            tag("code", disk["source"]),
            _size(disk["size"]) if disk["size"] else "not opened",
            *(disk[key] or "" for key in ("block_size", "model", "firmware")),
        ]
        for storage in results["storage"]
        for disk in storage["disks"]
    ]
    parts = [
        tag("h2", "Set-up"),
        _table([], (method | results["machine"] | results["versions"]).items(), "facts"),
        _table(["Storage", "Size", "Block", "Model", "Firmware"], disks),
    ]
    for run in (run for run in results["runs"] if run["passes"]):
        parts += [_notice(run["status"], ": ".join(filter(None, (run["title"], run["reason"]))))]
        parts += _commands([run])
    return tag("section", *parts, id="setup")


def page(results: Json) -> str:
    cautions = list(results["cautions"])
    if any(run["emulated"] for run in results["runs"]):
        cautions.append("The guests were emulated, without KVM.")
    if any(run["passes"] and run["status"] != "done" for run in results["runs"]):
        cautions.append("Preconditioning was asked for, and was not completed.")
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'),
        tag("title", f"Ferrule storage report, {results['started']}"),
        tag("style", Markup(Path(__file__).with_name("page.css").read_text())),
    )
    items = tag("ul", *(tag("li", caution) for caution in cautions))
    warning = [
        tag("div", tag("b", "Before you quote these figures"), items, class_="notice caution")
    ]
    body = tag(
        "body",
        tag("h1", "Ferrule storage report"),
        tag("p", results["started"], Markup("<br>"), results["machine"]["Host"], class_="about"),
        _verdict(results),
        *warning * bool(cautions),
        _overview(results),
        tag("p", tag("a", "The set-up: hardware, storage, versions and method", href="#setup")),
        *(_experiment(experiment, results) for experiment in results["experiments"]),
        _setup(results),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
