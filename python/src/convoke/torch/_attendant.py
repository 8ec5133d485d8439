"""A group's thread, which exists only while there is work, and is replaced if a callback holds it up."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

# How long the thread stays when it has nothing to do, in seconds.
_LINGER = 0.5
# How long a callback may keep other work waiting. It may be waiting for that work.
_HELD_UP = 0.05


class Attendant:
    def __init__(self, attend: Callable[[float], float], is_busy: Callable[[], bool]) -> None:
        """``attend`` is one round.

        It gets the time since the last summons, and returns that until the next round.
        """
        self._attend, self._is_busy = attend, is_busy
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._summoned = 0.0
        self._on_duty: threading.Thread | None = None
        self._threads: set[threading.Thread] = set()
        """Also those that have been replaced, and are still in their callbacks."""
        self._in_callback = False
        self._relief: threading.Timer | None = None

    def summon(self, *, at_once: bool = False) -> None:
        """Says that there is new work."""
        with self._lock:
            self._summoned = time.monotonic()
            if self._on_duty is None:
                self._start()
            elif self._in_callback:
                self._call_relief()
        if at_once:
            self._wake.set()

    def dismiss(self) -> None:
        """Lets the threads finish their work, and waits for them to end."""
        self._summoned = float("-inf")
        self._wake.set()
        while not self.is_current() and (threads := self._threads.copy()):
            threads.pop().join()

    def is_current(self) -> bool:
        return threading.current_thread() in self._threads

    def run_callback(self, callback: Callable[[], None]) -> bool:
        """Runs a program's code within a round.

        False if the thread has been replaced, and must end the round.
        """
        with self._lock:
            self._in_callback = True
            if self._is_busy():
                self._call_relief()
        callback()
        with self._lock:
            if self._on_duty is not threading.current_thread():
                return False
            if self._relief is not None:
                self._relief.cancel()
            self._in_callback, self._relief = False, None
            return True

    def _start(self) -> None:
        self._on_duty = threading.Thread(target=self._run, name="convoke-group", daemon=True)
        self._on_duty.start()
        self._threads.add(self._on_duty)

    def _call_relief(self) -> None:
        if self._relief is None:
            self._relief = threading.Timer(_HELD_UP, self._relieve)
            self._relief.daemon = True
            self._relief.start()

    def _relieve(self) -> None:
        with self._lock:
            if self._relief is threading.current_thread():
                self._in_callback, self._relief = False, None
                self._start()

    def _run(self) -> None:
        me = threading.current_thread()
        try:
            while True:
                with self._lock:
                    age = time.monotonic() - self._summoned
                    if self._on_duty is not me:
                        return
                    if age > _LINGER and not self._is_busy():
                        self._on_duty = None
                        return
                self._wake.clear()
                if pause := self._attend(age):
                    self._wake.wait(pause)
        finally:
            self._threads.discard(me)
