"""Speaking to a managed process's control socket."""

import contextlib
import json
import os
import socket
import threading
from pathlib import Path

from support.processes import TIMEOUT_S

EVERYTHING_BYTES = 1 << 50


def connect(path):
    """Through a descriptor, since the path may be too long for an address."""
    caller, place = socket.socket(socket.AF_UNIX), os.open(path, os.O_PATH)
    try:
        caller.connect(f"/proc/self/fd/{place}")
    finally:
        os.close(place)
    caller.settimeout(TIMEOUT_S)
    return caller


def reply_to(path, message):
    """None if it hangs up."""
    with connect(path) as caller, contextlib.suppress(ConnectionError):
        caller.sendall(message)
        with caller.makefile("rb") as replies:
            return json.loads(replies.readline() or "null")
    return None


def force_moves(directory, nbytes=EVERYTHING_BYTES):
    """Has each process of a test's own directory move its coldest pages to the host, if it has
    `--spill`. They come back as its launches and copies name them."""
    request = {"version": 1, "ask": "make_way", "uuid": None, "bytes": nbytes, "even_if_busy": True}
    for path in Path(directory).glob("*.sock"):
        # The process may have ended meanwhile.
        with contextlib.suppress(OSError):
            reply_to(path, f"{json.dumps(request)}\n".encode())


@contextlib.contextmanager
def forcing_moves(directory, nbytes=EVERYTHING_BYTES, pause_s=0.03):
    """The same, again and again."""
    done = threading.Event()

    def repeat():
        while not done.wait(pause_s):
            force_moves(directory, nbytes)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
