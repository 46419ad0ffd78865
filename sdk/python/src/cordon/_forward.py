"""Carries TCP connections from this process to a port in a sandbox."""

import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Self

import grpc

from cordon._connection import Connection
from cordon._errors import CordonError
from cordon.v1.supervisor_pb2 import ForwardRequest, ForwardResponse, ForwardStart

_CHUNK_BYTES = 64 << 10
_ACCEPT_PAUSE = 0.1
# With this SO_LINGER, closing a socket resets its connection.
_RESET = struct.pack("ii", 1, 0)
# A second, as a struct timeval.
_SEND_TIMEOUT = struct.pack("ll", 1, 0)


class Forward:
    """A listener in this process, from Sandbox.forward. Leaving a `with` block closes it."""

    def __init__(
        self,
        api: Connection,
        start: ForwardStart,
        address: tuple[str, int],
        on_error: Callable[[Exception], object] | None,
    ) -> None:
        self._api, self._start, self._on_error = api, start, on_error
        self._listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self._listener.settimeout(None)
        self.host: str = self._listener.getsockname()[0]
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._calls: dict[socket.socket, grpc.Call] = {}
        self._closed = threading.Event()
        api.closers.add(self.close)
        threading.Thread(target=self._accept, name="cordon-forward", daemon=True).start()

    def close(self) -> None:
        """Stops listening, and cuts the connections."""
        self._api.closers.discard(self.close)
        with self._lock:
            self._closed.set()
            # Unlike a close, this wakes the thread that waits for a connection.
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            for call in self._calls.values():
                call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError as error:
                    self._report(error)
                    self._closed.wait(_ACCEPT_PAUSE)
                else:
                    threading.Thread(target=self._serve, args=(connection,), name="cordon-forward", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            try:
                self._relay(connection)
            except (CordonError, OSError) as error:
                # A reset, so that the peer does not take a part of an answer for the whole.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
                if isinstance(error, CordonError) and error.reason != "ABORTED":
                    self._report(error)
            finally:
                with self._lock:
                    self._calls.pop(connection, None)
                # This wakes gRPC's thread, if it is still reading.
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)

    def _relay(self, connection: socket.socket) -> None:
        """Carries one connection. Each direction ends by itself."""
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            if self._closed.is_set():
                return
            call = self._calls[connection] = self._api.stub.Forward(self._requests(connection))
        with closing(self._api.responses(call, ForwardResponse)) as responses:
            for response in responses:
                if response.end:
                    connection.shutdown(socket.SHUT_WR)
                elif response.data:
                    self._send(connection, response.data)

    def _send(self, connection: socket.socket, data: bytes) -> None:
        """Sends all of data. Unlike sendall, it stops waiting for a peer that does not read once this is closed."""
        rest = memoryview(data)
        while rest and not self._closed.is_set():
            with suppress(BlockingIOError):
                rest = rest[connection.send(rest) :]
        if rest:
            raise ConnectionAbortedError

    def _requests(self, connection: socket.socket) -> Iterator[ForwardRequest]:
        yield ForwardRequest(start=self._start)
        try:
            while data := connection.recv(_CHUNK_BYTES):
                yield ForwardRequest(data=data)
        except OSError:
            with self._lock:
                if call := self._calls.get(connection):
                    call.cancel()

    def _report(self, error: Exception) -> None:
        if self._on_error and not self._closed.is_set():
            self._on_error(error)
