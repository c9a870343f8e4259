"""Hold off Ctrl-C and other signals while the model is neither old nor new."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Interrupts:
    """Inside `with`, a signal's handler runs only when the block ends, or inside `allowed()`."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, FrameType | None] = {}
        self._is_holding = False

    def __enter__(self) -> "Interrupts":
        self._is_holding = True
        # Python runs handlers in the main thread only, and only a handler of Python's can raise.
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            for number in signal.valid_signals() if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
            on_error.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, handler)
        finally:
            self._let_through()

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Let a signal interrupt work that can be undone. A second one waits for the rollback."""
        try:
            self._let_through()
            yield
        finally:
            self._is_holding = True

    def _let_through(self) -> None:
        self._is_holding = False
        while self._waiting:
            self._handle(*self._waiting.popitem())

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_holding:
            self._waiting[number] = frame
            return
        self._is_holding = True
        self._handlers[number](number, frame)
        self._is_holding = False
