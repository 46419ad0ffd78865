"""The channel to a supervisor."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar
from urllib.parse import quote

import grpc

from cordon._errors import translate
from cordon._lifelines import Lifelines
from cordon._supctl import Supctl
from cordon._ties import Ties
from cordon.v1.supervisor_pb2_grpc import SupervisorServiceStub

T = TypeVar("T")

_OPTIONS = (
    ("grpc.default_authority", "cordon"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # Sandboxes can be tied to the connection, so it is neither shared nor closed when idle.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.max_receive_message_length", 40 << 20),
    # A fixed window keeps the output in flight within what a restarted supervisor can send again.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 512 << 10),
)


class Connection:
    def __init__(self, socket: str, reconnect: float, supctl: str) -> None:
        self.socket, self.reconnect = socket, reconnect
        self.channel = grpc.insecure_channel(f"unix:{quote(socket)}", _OPTIONS)
        self.stub = SupervisorServiceStub(self.channel)
        self.lifelines = Lifelines(socket)
        self.ties = Ties(self.channel, self.stub, self.lifelines)
        self.commands: dict[grpc.Call, object] = {}
        """Those whose calls are open. Collecting one that the caller did not keep would kill it."""
        self.supctl = Supctl(socket, supctl)
        self.closers: set[Callable[[], None]] = set()
        """What the client calls when it is closed."""

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raises gRPC's errors as CordonErrors."""
        try:
            yield
        except grpc.RpcError as error:
            raise translate(error, self.socket) from None

    def responses(self, call: grpc.Call, _kind: type[T]) -> Generator[T, None, None]:
        """Yields a call's responses, and cancels it if the iteration is left early."""
        try:
            with self.errors():
                yield from call
        finally:
            call.cancel()
