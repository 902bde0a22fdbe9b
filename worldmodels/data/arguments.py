"""The check on every count that users pass, such as a number of draws."""

from typing import Any

import numpy as np


def require_count(name: str, value: Any, *, least: int = 1, most: int = 1_000_000) -> None:
    """None stands for a default. `most` refuses at once what would only fill the memory or never end."""
    if value is not None and not (isinstance(value, int | np.integer) and least <= value <= most):
        raise ValueError(f"{name} must be a whole number of at least {least} and at most {most:,}, got {value!r}.")
