"""What all figures share. They are drawn without pyplot, so they need no screen and leave no global state."""

from pathlib import Path

from matplotlib.figure import Figure

from worldmodels.storage.files import atomic_path

MODEL_COLOUR, REAL_COLOUR = "#d95f02", "#4d5b6b"


def save_figure(figure: Figure, path: str | Path) -> None:
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110, format=Path(path).suffix[1:] or "png")


def plain(text: str) -> str:
    """Users' names as text: Matplotlib would read what lies between dollar signs as maths."""
    return text.replace("$", r"\$")
