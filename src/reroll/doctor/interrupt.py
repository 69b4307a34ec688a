"""Noticing Ctrl-C while XLA compiles, when Python itself cannot."""

import contextlib
import signal
import socket
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def interrupt_counter() -> Iterator[Callable[[], int]]:
    """A function, for any thread, that counts the interrupts since it was last called.

    Python runs a signal's handler only when the main thread returns from C, but it writes the signal
    to its wake-up socket at once.
    """
    reader, writer = socket.socketpair()

    def count() -> int:
        try:
            return reader.recv(4096).count(signal.SIGINT)
        except OSError:  # nothing has arrived
            return 0

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield count
        finally:
            signal.set_wakeup_fd(previous)
