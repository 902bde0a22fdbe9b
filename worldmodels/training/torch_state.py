"""Torch's process-wide settings, held at what the networks need and then put back."""

import contextlib
import threading
from collections.abc import Iterator

import torch

HAS_BFLOAT16: bool = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # in hardware; emulated, it is slower
_lock = threading.Lock()
_saved: dict[int, tuple[int, torch.dtype]] = {}  # the user's settings, for each thread that is inside


@contextlib.contextmanager
def standard_torch() -> Iterator[None]:
    """float32 on the CPU with no autocast, on one thread.

    Small networks gain nothing from more threads, and run many times slower if one must wait for a busy core.
    """
    if (thread := threading.get_ident()) in _saved:
        yield
        return
    with _lock:  # a thread that is already inside has changed the settings, and knows the user's
        _saved[thread] = next(iter(_saved.values()), (torch.get_num_threads(), torch.get_default_dtype()))
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
    try:
        with contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            yield
    finally:
        with _lock:
            threads, dtype = _saved.pop(thread)
            torch.set_num_threads(threads)
            if not _saved:
                torch.set_default_dtype(dtype)


@contextlib.contextmanager
def without_denormals() -> Iterator[None]:
    """The probabilities of dead branches sink into denormal numbers, on which a CPU is many times slower."""
    was_flushing = (torch.tensor(1e-40) * 1).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
