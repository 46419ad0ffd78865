"""Runs commands in Cordon sandboxes. The rest of the API's messages are in cordon.v1."""

from cordon._client import Client
from cordon._command import Command, ExecResult, Output
from cordon._errors import CordonError
from cordon._sandbox import FileEntry, Sandbox
from cordon.v1.command_pb2 import Outcome
from cordon.v1.event_pb2 import Event, EventReason, EventType
from cordon.v1.files_pb2 import FileType
from cordon.v1.isolation_pb2 import Isolation, IsolationReason, IsolationStatus
from cordon.v1.network_pb2 import Counters, Denial, Network, NetworkMode
from cordon.v1.sandbox_pb2 import Lifetime, Limits, Mount, SandboxState, Spec, Workspace

__all__ = [
    "Client",
    "Command",
    "CordonError",
    "Counters",
    "Denial",
    "Event",
    "EventReason",
    "EventType",
    "ExecResult",
    "FileEntry",
    "FileType",
    "Isolation",
    "IsolationReason",
    "IsolationStatus",
    "Lifetime",
    "Limits",
    "Mount",
    "Network",
    "NetworkMode",
    "Outcome",
    "Output",
    "Sandbox",
    "SandboxState",
    "Spec",
    "Workspace",
]
