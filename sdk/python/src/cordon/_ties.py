"""Keeps a client's claim on the sandboxes that end with it."""

import threading
from contextlib import suppress

import grpc

from cordon.v1.supervisor_pb2 import GetRequest
from cordon.v1.supervisor_pb2_grpc import SupervisorServiceStub

# A grpc.health.v1.HealthCheckResponse with the status SERVING.
_SERVING = b"\x08\x01"


class Ties:
    """Ties sandboxes to each new connection, since a restart cuts the one that launched them."""

    def __init__(self, channel: grpc.Channel, stub: SupervisorServiceStub) -> None:
        self._channel, self._stub = channel, stub
        self._ids: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="cordon-ties", daemon=True)

    def add(self, sandbox: str) -> None:
        with self._lock:
            self._ids.add(sandbox)
            if self._thread.ident is None:
                self._thread.start()

    def discard(self, sandbox: str) -> None:
        self._ids.discard(sandbox)

    def close(self) -> None:
        """Ends the thread, once the channel is closed too."""
        self._closed.set()

    def _keep(self) -> None:
        # A health watch lasts as long as its supervisor. Channel.subscribe would poll, and races with close.
        while not self._closed.wait(0.1):
            # A channel that has just been closed raises ValueError.
            with suppress(grpc.RpcError, ValueError):
                watch = self._channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", wait_for_ready=True)
                for status in watch:
                    if status == _SERVING:
                        self._reclaim()
                    else:
                        watch.cancel()

    def _reclaim(self) -> None:
        for sandbox in self._ids.copy():
            # If this fails the sandbox ends, and its next call says why.
            with suppress(grpc.RpcError):
                self._stub.Get(GetRequest(sandbox=sandbox, reclaim=True))
