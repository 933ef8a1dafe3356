"""Carries out a plan, stage by stage. A failure costs only the runs that it touches."""

import contextlib
import itertools
from collections.abc import Callable

from benchmark.process import BenchError
from experiments import guest, host, server, target
from experiments.busy import check_free
from experiments.drives import SETTLING_SECONDS, NotRestored, tool
from experiments.host import Rig
from experiments.jobs import Route
from experiments.plan import Plan, Run
from experiments.programs import Unsupported
from experiments.progress import Progress, say
from experiments.settings import Settings
from experiments.storage import PATHS, Storage
from lab.qemu import GuestError


def _explain(error: Exception) -> str:
    worded = (BenchError, GuestError, OSError, tool.Refusal)
    return str(error) if isinstance(error, worded) else repr(error)


def examine(storage: Storage, settings: Settings) -> None:
    """Storage that cannot be opened gets a problem, which its runs then give as their reason."""
    try:
        with server.access(storage):
            for disk in storage.disks:
                disk.facts = server.examine(disk, settings)
    except NotRestored:
        raise
    except BenchError as error:
        storage.problem = str(error)
        say(f"report: {error}")


class Runner:
    def __init__(self, plan: Plan, save: Callable[[], None]) -> None:
        self._plan, self._save, self._settings = plan, save, plan.settings
        self._runs = sorted((run for run in plan.runs if run.pending), key=plan.stage)
        self._progress = Progress(
            [run.seconds for run in self._runs for _ in range(self._rounds(run))]
        )

    def _rounds(self, run: Run) -> int:
        return 1 if run.passes else self._settings.rounds

    def _rig(self, run: Run) -> contextlib.AbstractContextManager[Rig]:
        storage, settings = self._plan.storages[run.storage], self._settings
        writes = run.job.load.writes
        match run.job.route:
            case Route.FERRULE | Route.KERNEL if storage.kind in PATHS:
                return host.on_either(storage, settings)
            case Route.FERRULE:
                return host.on_ferrule(storage, settings)
            case Route.KERNEL:
                return host.on_kernel(storage, settings)
            case Route.FERRULE_TARGET:
                return target.on_ferrule(storage, settings)
            case Route.KERNEL_TARGET:
                return target.on_kernel(storage, settings)
            case Route.FERRULE_GUEST:
                return guest.on_ferrule(storage, settings, writes)
            case Route.QEMU_GUEST:
                return guest.on_qemu(storage, settings, writes)

    def _give_up(self, runs: list[Run], error: Exception, begun: int = 0) -> None:
        status = "skipped" if isinstance(error, Unsupported) else "failed"
        say(f"  {status}: {_explain(error)}")
        for run in runs:
            run.end(status, _explain(error))
            for _ in range(self._rounds(run) - len(run.rounds) - begun):
                self._progress.drop(run.seconds)

    def _step(self, run: Run, rig: Rig) -> None:
        storage = self._plan.storages[run.storage]
        self._progress.begin(run.title, run.seconds)
        try:
            if run.passes:
                prepared = host.fill(storage, self._settings, run.job.load, run.passes)
            else:
                prepared = rig(run.job)
            run.commands, run.emulated = prepared.commands, prepared.emulated
            run.rounds.append(prepared.measure())
        except Exception as error:
            self._give_up([run], error, begun=1)
        else:
            self._progress.end()
            if len(run.rounds) == self._rounds(run):
                run.end("done")
        self._save()

    def _stage(self, runs: list[Run]) -> None:
        """Each round takes every run in turn, so that a drift falls on all of them alike."""
        with contextlib.ExitStack() as stack:
            try:
                for disk in self._plan.storages[runs[0].storage].disks:
                    check_free(disk, SETTLING_SECONDS)  # again, since a plan can take hours
                rig = stack.enter_context(self._rig(runs[0]))
            except NotRestored:
                raise
            except Exception as error:
                self._give_up(runs, error)
            while runs := [run for run in runs if run.pending]:
                for run in runs:
                    self._step(run, rig)
                runs.reverse()

    def run(self) -> None:
        for _, runs in itertools.groupby(self._runs, self._plan.stage):
            try:
                self._stage(list(runs))
            except NotRestored:
                raise
            except Exception as error:  # in its clean-up; the next stage checks for itself
                say(f"report: {_explain(error)}")
