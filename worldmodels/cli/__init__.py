"""The command line. Each verb is a thin call of the public names, which it imports late so that --help is quick."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType

import click

from worldmodels import __version__
from worldmodels.cli import benchmark, data, demo, forecast, models


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def worldmodels() -> None:
    """Turn transitions from an env, a log or a video into a learned env whose randomness is right."""


for _command in (
    *(demo.demo, data.collect, data.import_),
    *(models.fit, models.evaluate, forecast.forecast, models.train, models.rollout, benchmark.benchmark),
):
    worldmodels.add_command(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Any failure is one line on stderr and a non-zero exit. Set WORLDMODELS_TRACEBACK=1 to see where it arose."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # our own message names the damaged file
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    try:
        with warnings.catch_warnings(), _sigterm_as_ctrl_c():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {_one_line(message)}", err=True)
            worldmodels.main(arguments, "worldmodels", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"Error: {_one_line(error.format_message())}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        click.echo("Interrupted.", err=True)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("WORLDMODELS_TRACEBACK"):
            raise
        click.echo(f"Error: {_one_line(error) or type(error).__name__}", err=True)
        sys.exit(1)


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Schedulers and containers stop a job with SIGTERM, and its work should be kept all the same."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)  # a fit may have put Ctrl-C off, and a background job ignores it
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        yield


def _one_line(message: object) -> str:
    return " ".join(str(message).split())
