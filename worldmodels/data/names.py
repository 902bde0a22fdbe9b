"""Names for the numbers of a space that came without any."""

from typing import Any

import numpy as np

from worldmodels.data.spaces import leaf_spaces


def value_names(space: Any, name: str) -> tuple[str, ...]:
    """One for each column of `batches.as_matrix`, such as "obs[2]"."""
    leaves = leaf_spaces(space, name).items()
    return tuple(
        path + (str(list(index)) if index else "") for path, leaf in leaves for index in np.ndindex(leaf.shape)
    )
