"""Keeps a client's claim on the sandboxes that end with it."""

import socket
import threading
from contextlib import suppress

import grpc

from cordon._lifelines import Lifelines, has_ended
from cordon.v1.supervisor_pb2 import GetRequest
from cordon.v1.supervisor_pb2_grpc import SupervisorServiceStub

# A grpc.health.v1.HealthCheckResponse with the status SERVING.
_SERVING = b"\x08\x01"


class Ties:
    """Ties sandboxes to each new connection, since a restart cuts the one that launched them."""

    def __init__(self, channel: grpc.Channel, stub: SupervisorServiceStub, lifelines: Lifelines) -> None:
        self._channel, self._stub, self._lifelines = channel, stub, lifelines
        self._tied: dict[str, socket.socket | None] = {}
        """Each sandbox's lifeline, by its id."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="cordon-ties", daemon=True)

    def add(self, sandbox: str) -> None:
        line = self._lifelines.open(sandbox, "sandbox")
        with self._lock:
            # The supervisor hangs up when a sandbox ends by itself.
            for other, other_line in self._tied.items():
                if other_line and has_ended(other_line):
                    self._lifelines.close(other_line)
                    self._tied[other] = None
            self._tied[sandbox] = line
            if self._thread.ident is None:
                self._thread.start()

    def discard(self, sandbox: str) -> None:
        with self._lock:
            self._lifelines.close(self._tied.pop(sandbox, None))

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
        for sandbox in self._tied.copy():
            # If this fails the sandbox ends, and its next call says why.
            with suppress(grpc.RpcError):
                self._stub.Get(GetRequest(sandbox=sandbox, reclaim=True))
                with self._lock:
                    if sandbox in self._tied and not self._tied[sandbox]:
                        self._tied[sandbox] = self._lifelines.open(sandbox, "sandbox")
