"""What the training runs of one fit share, and how they outlive Ctrl-C or a kill."""

import time
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch

from worldmodels.storage import container
from worldmodels.storage.manifest import stored

_SECONDS_BETWEEN_SAVES = 5.0  # this decides only how much a kill costs, and never the result


@stored("trainer")
@dataclass(frozen=True, eq=False)
class TrainerState:
    """All that one run needs to go on. `schedule` is None once it has finished."""

    schedule: dict[str, int] | None
    arrays: dict[str, dict[str, np.ndarray]]

    def for_model(self) -> Self:
        """A model holds the weights of a finished run itself."""
        unfinished = self.schedule is not None
        return replace(self, arrays={name: part for name, part in self.arrays.items() if unfinished or name != "kept"})


@dataclass
class Job:
    """One fit. Its runs are named, such as "sgan 1", and each leaves its state in `states`."""

    seed: int
    device: torch.device
    progress: bool
    path: Path | None = None
    fingerprint: str = ""  # of the request that `path` belongs to
    online: bool = False  # the data is that of an improving agent, in order
    section: str = ""  # begins the name of each run, where a fit has several parts with the same runs
    states: dict[str, TrainerState] = field(default_factory=dict)
    inherited: dict[str, TrainerState] = field(default_factory=dict)  # from the model that this fit continues
    interrupt: KeyboardInterrupt | None = None  # once set, runs end at once, so that a model can still be built
    _saved_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.path is not None and self.path.exists() and not self.section:
            saved = container.read(self.path, "checkpoint", dict)
            if saved["fingerprint"] != self.fingerprint:
                raise ValueError(
                    f"{self.path} is the checkpoint of a fit with other data, options or seed. "
                    "Repeat that call to finish it, or remove the file."
                )
            self.seed, self.states = saved["seed"], saved["states"]

    def rng(self, name: str) -> torch.Generator:
        """A stream for one purpose, which does not depend on how far any other has got."""
        seeds = np.random.SeedSequence([self.seed, zlib.crc32(name.encode())])
        return torch.Generator().manual_seed(int(seeds.generate_state(1)[0]))

    @property
    def save_is_due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES

    def save(self) -> None:
        if self.path is not None:
            content = {"fingerprint": self.fingerprint, "seed": self.seed, "states": self.states}
            container.write(self.path, "checkpoint", content)
            self._saved_at = time.monotonic()
