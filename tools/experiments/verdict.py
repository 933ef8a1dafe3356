"""What the results come to, in a few sentences."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmark.stats import Spread, spread
from experiments.jobs import READ, Route
from experiments.plan import NOT_CHOSEN
from experiments.words import count, duration

Json = dict[str, Any]
LEVEL = 1.05  # a smaller ratio is no difference


def _iops(run: Json) -> Spread:
    return spread([sample["iops"] for sample in run["rounds"]])


def _counts(run: Json) -> bool:
    return run["status"] == "done" and not run["passes"] and not run["emulated"]


def _where(run: Json) -> str:
    job = run["job"]
    words = [job["load"]["title"], f"depth {job['depth']}"]
    words += [f"{job[key]} {key}" for key in ("cores", "connections") if job[key] > 1]
    return ", ".join(words)


def _best(runs: list[Json]) -> Iterator[str]:
    """Of Ferrule on the host."""
    reads = [
        run
        for run in runs
        if run["job"]["route"] == Route.FERRULE
        and run["job"]["tool"] != "driver"
        and run["job"]["load"]["title"] == READ.title
    ]
    if reads:
        best = max(reads, key=lambda run: _iops(run).median)
        yield f"Ferrule reached {count(_iops(best).median)} IOPS ({_where(best)})."
    if singles := [run for run in reads if run["job"]["depth"] == 1]:
        means = ([sample["latency_ns"]["mean"] for sample in run["rounds"]] for run in singles)
        shortest = min(spread(rounds).median for rounds in means)
        yield f"One 4 KiB read at a time took {duration(shortest)} on average."


def _pairs(results: Json, storage: int) -> dict[tuple[str, str], set[tuple[int, int]]]:
    """By the names of our series and a rival's, the runs in which they had the same job."""
    runs, pairs = results["runs"], dict[tuple[str, str], set[tuple[int, int]]]()
    panels = (panel for experiment in results["experiments"] for panel in experiment["panels"])
    for points in (panel["points"] for panel in panels if panel["storage"] == storage):
        ours = points[0]["series"]
        measured = {(p["series"], p["x"]): p["run"] for p in points if _counts(runs[p["run"]])}
        for (name, x), number in measured.items():
            if Route(runs[number]["job"]["route"]).through_kernel and (ours, x) in measured:
                pairs.setdefault((ours, name), set()).add((measured[ours, x], number))
    return pairs


def _outcome(ours: Spread, theirs: Spread) -> str:
    if ours.median > theirs.median * LEVEL and ours.low > theirs.high:
        return "faster"
    if theirs.median > ours.median * LEVEL and theirs.low > ours.high:
        return "slower"
    return "level"


def _comparison(names: tuple[str, str], pairs: list[tuple[Json, Json]]) -> str:
    def ratio(pair: tuple[Json, Json]) -> float:
        return _iops(pair[0]).median / _iops(pair[1]).median

    def tell(pair: tuple[Json, Json]) -> str:
        return f"{ratio(pair):.2f} times the IOPS ({_where(pair[0])})"

    outcomes = Counter(_outcome(_iops(ours), _iops(theirs)) for ours, theirs in pairs)
    if len(pairs) == 1:
        return f"{names[0]} against {names[1]}: {min(outcomes)}, with {tell(pairs[0])}."
    tally = ", ".join(f"{word} in {n}" for word, n in sorted(outcomes.items()))
    return (
        f"{names[0]} against {names[1]}, in {len(pairs)} loads: {tally}. "
        f"At best {tell(max(pairs, key=ratio))}; at worst {tell(min(pairs, key=ratio))}."
    )


def why_nothing_ran(results: Json) -> list[str]:
    """Empty unless everything was skipped."""
    if any(run["status"] != "skipped" for run in results["runs"] if not run["passes"]):
        return []
    reasons = [run["reason"] for run in results["runs"] if not run["passes"]]
    for experiment in results["experiments"]:
        unfit = (reason for reason in experiment["skipped"] if reason != NOT_CHOSEN)
        reasons += (f"{experiment['name']}: {reason}" for reason in unfit)
    return list(dict.fromkeys(reasons))


def verdict(results: Json) -> dict[str, list[str]]:
    """Sentences under each heading."""
    if reasons := why_nothing_ran(results):
        return {"Nothing was measured": reasons}
    runs, found = results["runs"], {}
    for index, storage in enumerate(results["storage"]):
        own = [run for run in runs if run["storage"] == index]
        lines = list(_best([run for run in own if _counts(run)]))
        for names, pairs in _pairs(results, index).items():
            lines.append(_comparison(names, [(runs[a], runs[b]) for a, b in sorted(pairs)]))
        if not _pairs(results, index):
            lines.append(storage["problem"] or "Nothing compares Ferrule with the kernel or QEMU.")
        if any(run["emulated"] for run in own):
            lines.append("The emulated guests are left out of this.")
        counts = Counter(run["status"] for run in own)
        if counts:
            lines.append(f"Measurements: {', '.join(f'{n} {word}' for word, n in counts.items())}.")
        found[storage["title"]] = lines
    return found
