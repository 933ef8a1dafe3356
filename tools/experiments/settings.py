"""What the user has chosen, and where the programs are."""

from dataclasses import dataclass
from pathlib import Path

from experiments.storage import Disk

ROOT = Path(__file__).resolve().parents[2]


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
        return self.build / "app/ferrule"

    @property
    def perf(self) -> Path:
        return self.build / "app/ferrule-perf"

    @property
    def engine(self) -> Path:
        return self.build / "app/ferrule-fio.so"

    def may_write(self, disk: Disk) -> bool:
        return self.allow_writes and not disk.has("ro")
