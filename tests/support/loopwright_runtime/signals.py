"""Deliver signals to a test while a library runs."""

import signal
from contextlib import contextmanager


@contextmanager
def send_signals(handler):
    """Call `handler` as a signal handler every 10 ms of this process's CPU time."""
    previous_handler = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
