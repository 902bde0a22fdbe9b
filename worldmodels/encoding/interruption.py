"""Ctrl-C, put off until there is something to keep."""

import signal
import threading


class Interruption:
    """Between `defer` and `close`, a first Ctrl-C only sets `requested`. A second one acts at once."""

    def __init__(self) -> None:
        self.requested = False

    def defer(self) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._note)

    def close(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._note:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note(self, *_: object) -> None:
        self.requested = True
        self.close()
