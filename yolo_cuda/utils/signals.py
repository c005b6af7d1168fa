"""Lets long work end at a point of its own choosing when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

# Ctrl-C; `timeout`, `docker stop` and systemd; a terminal that closes.
_STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Hands the number of each signal to stop to `handler`, and puts the earlier handlers back at the end.

    It does nothing outside the main thread, and a SIGHUP that is ignored, as under `nohup`, stays so.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in _STOP_SIGNALS if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, lambda number, _: handler(number)) for each in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


class StopRequest:
    """A context whose work ends at the next `check` after a signal to stop, and at once after a second Ctrl-C.

    The work ends by a `KeyboardInterrupt`, which goes no further than this context. `signal` is then the number.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        self._handlers.enter_context(on_stop_signal(self._note))
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> bool:
        self._handlers.close()
        if is_stop := isinstance(error, KeyboardInterrupt):
            self.signal = self.signal or signal.SIGINT
        return is_stop

    def check(self) -> None:
        """Call this wherever the work can end without losing anything."""
        if self.signal:
            raise KeyboardInterrupt

    def _note(self, number: int) -> None:
        if self.signal and number == signal.SIGINT:  # supervisors repeat the other signals without being asked
            raise KeyboardInterrupt
        self.signal = number
