"""Turns experiments and storage into runs, each of which is measured once and keeps its results."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from experiments.catalogue import EXPERIMENTS
from experiments.jobs import STREAM_WRITE, WRITE, Job, Route, Sample
from experiments.settings import Settings
from experiments.storage import MEMORY, PATHS, TITLES, Storage
from experiments.support import obstacle

NOT_CHOSEN = "it was not chosen; name it in --only"
FILL_BYTES_PER_SECOND = {STREAM_WRITE: 1.5e9, WRITE: 0.5e9}  # a guess, for the time left


@dataclass
class Run:
    storage: int
    job: Job
    title: str
    seconds: float  # that a round should take
    passes: int = 0  # over the whole storage, if it preconditions
    status: str = "unfinished"  # then done, skipped or failed
    reason: str = "the run was interrupted; run this experiment again with --only"
    emulated: bool = False
    commands: list[str] = field(default_factory=list)
    rounds: list[Sample] = field(default_factory=list)

    @property
    def pending(self) -> bool:
        return self.status == "unfinished"

    def end(self, status: str, reason: str = "") -> None:
        self.status, self.reason = status, reason


class Plan:
    def __init__(self, storages: list[Storage], names: Sequence[str], settings: Settings) -> None:
        self.storages, self.settings = storages, settings
        self.runs: list[Run] = []
        self._numbers: dict[tuple[int, Job], int] = {}
        self.experiments = [self._experiment(name, name in names) for name in EXPERIMENTS]
        for index, storage in enumerate(storages):
            if settings.precondition and storage.kind not in MEMORY:
                self._precondition(index, storage)

    def stage(self, run: Run) -> tuple[int, bool, bool, int]:
        """Runs of a stage share their set-up. Reads come first, since writes leave a drive busy."""
        late = run.job.load == WRITE if run.passes else run.job.load.writes
        route = run.job.route
        if route == Route.KERNEL and self.storages[run.storage].kind in PATHS:
            route = Route.FERRULE  # no driver changes, so the two can take turns
        return (run.storage, late, not run.passes, list(Route).index(route))

    def _add(self, run: Run) -> None:
        if reason := obstacle(run.job, self.storages[run.storage], self.settings):
            run.end("skipped", reason)
        self.runs.append(run)

    def _number(self, storage: int, job: Job, title: str) -> int:
        if (storage, job) not in self._numbers:
            self._numbers[storage, job] = len(self.runs)
            self._add(Run(storage, job, title, self.settings.seconds + self.settings.warmup))
        return self._numbers[storage, job]

    def _precondition(self, index: int, storage: Storage) -> None:
        """Two sequential passes before the reads, and a random one before any writes."""
        writes = any(run.storage == index and run.job.load.writes for run in self.runs)
        for load, passes in [(STREAM_WRITE, 2), (WRITE, 1)][: 1 + writes]:
            job = Job(Route.FERRULE, "bdev", load, 32, disks=len(storage.disks))
            size = max(disk.facts.size for disk in storage.disks) * passes
            title = f"{TITLES[storage.kind]}, preconditioning: {passes} x its size in {load.title}s"
            self._add(Run(index, job, title, size / FILL_BYTES_PER_SECOND[load], passes))

    def _experiment(self, name: str, chosen: bool) -> dict[str, Any]:
        experiment = EXPERIMENTS[name]
        panels, skipped = [], []
        if not chosen:
            skipped.append(NOT_CHOSEN)
        elif unfit := [TITLES[s.kind] for s in self.storages if s.kind not in experiment.kinds]:
            skipped.append(f"it does not apply to: {', '.join(unfit)}; give {experiment.needs}")
        for index, storage in enumerate(self.storages):
            kind = TITLES[storage.kind]
            if not chosen or storage.kind not in experiment.kinds:
                continue
            for panel in experiment.panels(storage, self.settings):
                points = []
                for series, jobs in panel.series.items():
                    for x, job in jobs.items():
                        where = f"{job.load.title}, depth {job.depth}"
                        if isinstance(x, int) and panel.axis != "Depth":
                            where += f", {panel.axis.lower()} {x}"
                        number = self._number(index, job, f"{kind}, {name}: {series}, {where}")
                        points.append({"series": series, "x": x, "run": number})
                layout = {"title": panel.title, "axis": panel.axis, "plots": panel.plots}
                panels.append({"storage": index, **layout, "points": points})
        about = {"name": name, "title": experiment.title, "about": experiment.about}
        return about | {"skipped": skipped, "panels": panels}

    def results(self) -> dict[str, Any]:
        storages = [
            {
                "kind": storage.kind,
                "title": TITLES[storage.kind],
                "problem": storage.problem,
                "disks": [{"source": disk.source()} | asdict(disk.facts) for disk in storage.disks],
            }
            for storage in self.storages
        ]
        # Not asdict(), which would copy every histogram each time that the results are saved.
        runs = [vars(run) | {"job": asdict(run.job)} for run in self.runs]
        return {"storage": storages, "experiments": self.experiments, "runs": runs}
