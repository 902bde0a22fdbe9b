"""Seeds that give independent streams, and a fence around code that uses the global generators."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator

import numpy as np

_GLOBALS = threading.RLock()


def spawn_seeds(seed: int | None, count: int) -> list[int]:
    """Seeds for `count` consumers. Sharing one seed would make an env's coin equal the random action."""
    if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
        raise ValueError(f"seed must be a whole number of at least 0, or None, got {seed!r}.")
    return [int(child.generate_state(1)[0]) >> 1 for child in np.random.SeedSequence(seed).spawn(count)]


@contextlib.contextmanager
def seeded_globals(seed: int, *, wait: bool = True) -> Iterator[None]:
    """Seed the global generators that SB3 and torch's layers draw from, and put their states back afterwards.

    All threads share those generators, so they take turns here. Without `wait`, a thread whose turn it is not
    goes on at once, and leaves the generators alone.
    """
    if not _GLOBALS.acquire(blocking=wait):
        yield
        return
    with contextlib.ExitStack() as restore:
        restore.callback(_GLOBALS.release)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):  # code that needs torch has loaded it by now
            restore.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
            torch.default_generator.manual_seed(seed)
        yield
