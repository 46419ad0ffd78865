"""The one error of the package, and how gRPC's become it."""

import os
import shlex

import grpc

from cordon.sdk.status_pb2 import ErrorInfo, Status

DEFAULT_SOCKET = "/run/cordon/supervisor.sock"


class CordonError(Exception):
    """A call that failed. A command that ran and failed is a result, not an error.

    reason is the API's ErrorReason without its prefix, such as "SANDBOX_NOT_FOUND"; or "UNREACHABLE" if no
    supervisor answered; or "ABORTED" for a call or command that this process cancelled; or "OUTPUT_LOST" for a
    command that was killed because some of its output could not be had after a restart; or "SUPCTL_FAILED" if
    supctl, which profiles and git credentials need, could not be run.

    field is the path of the request's field at fault, or "".
    """

    def __init__(self, reason: str, message: str, field: str = "") -> None:
        super().__init__(reason, message, field)
        self.reason, self.message, self.field = reason, message, field

    def __str__(self) -> str:
        return self.message


def translate(error: grpc.RpcError, socket: str) -> CordonError:
    code, message = error.code(), error.details() or ""
    trailer = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    for detail in Status.FromString(trailer).details:
        if detail.type_url.endswith("/google.rpc.ErrorInfo"):
            info = ErrorInfo.FromString(detail.value)
            if info.domain == "cordon":
                return CordonError(info.reason, message, info.metadata.get("field", ""))
    match code:
        case grpc.StatusCode.UNAVAILABLE:
            return CordonError("UNREACHABLE", f"cannot reach the supervisor at {socket}: {_why(message, socket)}")
        case grpc.StatusCode.CANCELLED:
            return CordonError("ABORTED", message)
        case grpc.StatusCode.UNIMPLEMENTED:
            return CordonError("UNSPECIFIED", f"the supervisor is older than this client: {message}")
        case _:
            return CordonError("UNSPECIFIED", message)


def _why(message: str, socket: str) -> str:
    if "Permission denied" in message:
        return "permission denied; join the socket's group and log in again"
    if not os.path.exists(socket):
        start = "sudo supervisor --socket-group $(id -g)"
        service = " (if the package is installed, with `sudo systemctl start cordon` instead)"
        if socket != DEFAULT_SOCKET:
            start, service = f"{start} --socket {shlex.quote(socket)}", ""
        return f"nothing listens there; start one with `{start}`{service}, or set CORDON_SOCKET if it listens elsewhere"
    if "Connection refused" in message:
        return (
            "nothing listens there any more; start it again as it was started before, "
            "since it finds its sandboxes by its --state-dir"
        )
    return message
