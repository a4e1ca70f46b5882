"""List a tracker's boards without importing the compiler."""

from loopwright_runtime.wire.calls import Connection
from loopwright_runtime.wire.credentials import CLIENT
from loopwright_runtime.wire.wire_pb2 import Listing


def list_boards(tracker: str) -> Listing:
    """Return the boards and queue lengths of the tracker at the address `tracker`."""
    connection = Connection(tracker, CLIENT)
    try:
        return connection.list_boards()
    finally:
        connection.close()
