"""A client of one supervisor."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from cordon._connection import Connection
from cordon._sandbox import Sandbox
from cordon.v1 import sandbox_pb2
from cordon.v1.network_pb2 import Network
from cordon.v1.supervisor_pb2 import LaunchRequest, ListRequest


class Client:
    """A connection to a supervisor, which is made at the first call. Threads may share it.

    socket is by default $CORDON_SOCKET, or /run/cordon/supervisor.sock. reconnect is how many seconds a command
    waits for a supervisor that is restarting.
    """

    def __init__(self, socket: str | os.PathLike[str] = "", *, reconnect: float = 30) -> None:
        path = os.fspath(socket) or os.environ.get("CORDON_SOCKET") or "/run/cordon/supervisor.sock"
        self._api = Connection(path, reconnect)
        self.stub = self._api.stub
        """The generated stub, for the calls that have no method here. It raises gRPC's own errors."""

    def launch(self, spec: sandbox_pb2.Spec | Mapping[str, object] | None = None) -> Sandbox:
        """Builds a sandbox, or fails and leaves nothing. Host paths must be absolute.

        With no spec it has no network, and an empty, private workspace.
        """
        request = LaunchRequest(spec=_with_plain_paths(spec or {}))
        _check_rules(request.spec.network)
        with self._api.errors():
            record: sandbox_pb2.Sandbox = self.stub.Launch(request).sandbox
        if request.spec.lifetime.ends_with_client:
            self._api.ties.add(record.id)
        return Sandbox(self._api, record.id, record.notices)

    def sandbox(self, ref: str) -> Sandbox:
        """Returns a handle on a sandbox that exists, given its id, a prefix of that, or its name. It makes no call."""
        return Sandbox(self._api, ref)

    def list(self, labels: Mapping[str, str] | None = None) -> Sequence[sandbox_pb2.Sandbox]:
        """Lists the caller's live sandboxes that have all of the labels, oldest first."""
        with self._api.errors():
            return tuple(self.stub.List(ListRequest(labels=labels)).sandboxes)

    def close(self) -> None:
        """Kills this client's commands, and ends the sandboxes that it launched with lifetime.ends_with_client."""
        self._api.ties.close()
        self._api.lifelines.close_all()
        self._api.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _with_plain_paths(value: object) -> Any:  # noqa: ANN401
    """Protobuf takes no Path, and does not say which field had one."""
    if isinstance(value, Mapping):
        return {key: _with_plain_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_plain_paths(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_rules(network: Network) -> None:
    """Protobuf and mypy both take a string for a list, and deny="intranet" would deny eight one-letter hosts."""
    for name in ("allow", "deny", "allow_private"):
        rules = getattr(network, name)
        if len(rules) > 1 and all(len(rule) == 1 for rule in rules):
            raise TypeError(f"network.{name}: want a list of rules, not the string {''.join(rules)!r}")
