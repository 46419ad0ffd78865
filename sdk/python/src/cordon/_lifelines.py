"""Silent connections that tell a restarted supervisor that this client is still there."""

import socket
import threading
from contextlib import suppress

_ANSWER_TIMEOUT = 30


class Lifelines:
    """A client's lifelines. While one is open, the next supervisor waits for the client, however busy that is."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._open: set[socket.socket] = set()
        # The collector may finish a command, and so close its lifeline, in a thread that holds this.
        self._lock = threading.RLock()
        self._closed = False

    def open(self, sandbox: str, subject: str) -> socket.socket | None:
        """Returns once the supervisor has it. Without one, there is only the supervisor's grace period."""
        with self._lock:
            if self._closed:
                return None
            line = socket.socket(socket.AF_UNIX)
            self._open.add(line)
        with suppress(OSError):
            line.settimeout(_ANSWER_TIMEOUT)
            line.connect(self._path)
            line.sendall(f"LIFELINE {sandbox} {subject}\n".encode())
            if line.recv(16).startswith(b"OK\n"):
                line.setblocking(False)
                return line
        self.close(line)
        return None

    def close(self, line: socket.socket | None) -> None:
        if line:
            with self._lock:
                self._open.discard(line)
            line.close()

    def close_all(self) -> None:
        with self._lock:
            self._closed = True
            lines = list(self._open)
        for line in lines:
            self.close(line)


def has_ended(line: socket.socket) -> bool:
    """Says whether either side has closed a lifeline."""
    try:
        while line.recv(4096):  # Each new supervisor repeats its answer.
            pass
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
