"""Jobs whose storage is offered by an NVMe/TCP target on loopback: Ferrule's, or the kernel's."""

import contextlib
import socket
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmark.process import BenchError
from experiments import kernel, server
from experiments.drives import NotRestored
from experiments.host import Prepared, Rig
from experiments.jobs import Job, Sample, perf_options, perf_sample
from experiments.programs import Unsupported, run, spell, uninterrupted
from experiments.settings import Settings
from experiments.storage import Storage

NVMET = Path("/sys/kernel/config/nvmet")


class Endpoint:
    """A free port, a new subsystem, and the one host that it is to admit."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.nqn, self.host = (f"nqn.2014-08.org.nvmexpress:uuid:{uuid.uuid4()}" for _ in "ab")
        self.uri = f"nvme+tcp://127.0.0.1:{self.port}/{self.nqn}"


def _client(job: Job, at: Endpoint, settings: Settings) -> tuple[str, Callable[[], Sample]]:
    """ferrule-perf, on as many cores as the target has, and on others if there are any."""
    cpus = (settings.cpus[job.cores :] or settings.cpus)[: job.cores]
    command = [settings.perf, *perf_options(job, replace(settings, cpus=cpus))]
    options = f"hostnqn={at.host},{'shared' if job.load.writes else 'ro'}"
    for number in range(job.connections):
        command += ["--disk", f"connection{number}={at.uri},{options}"]
    seconds = settings.seconds + settings.warmup
    return spell(command, cpus), lambda: perf_sample(run(command, cpus, seconds))


@contextlib.contextmanager
def on_ferrule(storage: Storage, settings: Settings) -> Iterator[Rig]:
    """Each measurement gets a server of its own, since they differ in their cores."""
    disk, at = storage.first, Endpoint()

    def prepare(job: Job) -> Prepared:
        client, measure = _client(job, at, settings)
        export = f"{disk.name}={at.uri},host={at.host}{'' if job.load.writes else ',ro'}"
        options = (disk, job.load.writes, settings, job.cores, ["--export", export])

        def serve_and_measure() -> Sample:
            with server.serving(*options):
                return measure()

        target = spell(server.command(*options), settings.cpus[: job.cores])
        return Prepared([*before, f"{target} &", client], serve_and_measure)

    with server.access(storage) as before:
        yield prepare


def _undo(command: list[object]) -> None:
    try:
        with uninterrupted():
            run(command)
    except BenchError as error:
        raise NotRestored(f"the kernel's target is still set up; run `{spell(command)}`") from error


@contextlib.contextmanager
def _offered(node: Path, at: Endpoint) -> Iterator[list[str]]:
    """Sets the kernel's target up through configfs, and yields the commands that did."""
    subsystem, host = NVMET / "subsystems" / at.nqn, NVMET / "hosts" / at.host
    namespace, port = subsystem / "namespaces/1", NVMET / "ports" / str(at.port)
    address = {"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": at.port}
    commands: list[str] = []

    def do(command: list[object], undo: list[object]) -> None:
        with uninterrupted():
            run(command)
            stack.callback(_undo, undo)
        commands.append(spell(command))

    def assign(file: Path, value: object) -> None:
        file.write_text(str(value))
        commands.append(f"{spell(['printf', '%s', value])} >{file}")

    with contextlib.ExitStack() as stack:
        for folder in (host, subsystem, namespace, port):
            do(["mkdir", folder], ["rmdir", folder])
        assign(namespace / "device_path", node)
        assign(namespace / "enable", 1)
        for name, value in address.items():
            assign(port / f"addr_{name}", value)
        for what, where in ((host, subsystem / "allowed_hosts"), (subsystem, port / "subsystems")):
            do(["ln", "-s", what, where], ["rm", where / what.name])
        yield commands


@contextlib.contextmanager
def on_kernel(storage: Storage, settings: Settings) -> Iterator[Rig]:
    with contextlib.suppress(BenchError):
        run(["modprobe", "nvmet-tcp"])
    if not NVMET.exists() or not Path("/sys/module/nvmet_tcp").exists():
        raise Unsupported(
            "the kernel has no NVMe/TCP target; use one with the module nvmet-tcp, and mount "
            "configfs on /sys/kernel/config"
        )
    at = Endpoint()

    def prepare(job: Job) -> Prepared:
        client, measure = _client(job, at, settings)
        return Prepared([*before, *offer, client], measure)

    with kernel.device(storage.first) as (node, before), _offered(node, at) as offer:
        yield prepare
