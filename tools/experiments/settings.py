"""What the user has chosen, and where the programs are."""

from dataclasses import dataclass
from pathlib import Path

from experiments.storage import Disk

TOOLS = Path(__file__).resolve().parents[1]
# Once installed, that folder has links to the programs, laid out as in a build.
CHECKOUT = None if (TOOLS / "app").is_dir() else TOOLS.parent
BUILD = CHECKOUT / "build" if CHECKOUT else TOOLS
COMMAND = "tools/report" if CHECKOUT else "ferrule-report"


@dataclass(frozen=True)
class Settings:
    build: Path
    scratch: Path
    cpus: tuple[int, ...]
    depths: tuple[int, ...]
    seconds: float
    warmup: float
    rounds: int
    allow_writes: bool
    precondition: bool

    @property
    def server(self) -> Path:
        return (self.build / "app/ferrule").resolve()

    @property
    def perf(self) -> Path:
        return (self.build / "app/ferrule-perf").resolve()

    @property
    def engine(self) -> Path:
        return self.build / "app/ferrule-fio.so"

    def may_write(self, disk: Disk) -> bool:
        return self.allow_writes and not disk.has("ro")
