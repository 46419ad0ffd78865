"""Runs commands in Cordon sandboxes. The rest of the API's messages are in cordon.v1."""

from cordon._client import Client
from cordon._command import Command, ExecResult, Offsets, Output
from cordon._detached import DetachedCommand
from cordon._errors import CordonError
from cordon._fields import extend_constructors as _extend_constructors
from cordon._forward import Forward
from cordon._sandbox import FileEntry, FileEvent, Sandbox
from cordon._secrets import secret_from_env
from cordon.v1.changes_pb2 import Change, ChangeKind, ChangeSet
from cordon.v1.command_pb2 import CommandInfo, Outcome
from cordon.v1.event_pb2 import Event, EventReason, EventType
from cordon.v1.files_pb2 import FileEventType, FileType
from cordon.v1.image_pb2 import RegistryCredentials
from cordon.v1.isolation_pb2 import Isolation, IsolationReason, IsolationStatus
from cordon.v1.network_pb2 import Counters, Denial, Network, NetworkMode
from cordon.v1.route_pb2 import HostSecret, Route, Secret
from cordon.v1.sandbox_pb2 import (
    EndAction,
    FilesystemMode,
    GitMode,
    Lifetime,
    Limits,
    MetadataChange,
    Mount,
    SandboxState,
    Spec,
    VolumeMount,
    Workspace,
)
from cordon.v1.snapshot_pb2 import Snapshot
from cordon.v1.volume_pb2 import Volume

_extend_constructors()

__all__ = [
    "Change",
    "ChangeKind",
    "ChangeSet",
    "Client",
    "Command",
    "CommandInfo",
    "CordonError",
    "Counters",
    "Denial",
    "DetachedCommand",
    "EndAction",
    "Event",
    "EventReason",
    "EventType",
    "ExecResult",
    "FileEntry",
    "FileEvent",
    "FileEventType",
    "FileType",
    "FilesystemMode",
    "Forward",
    "GitMode",
    "HostSecret",
    "Isolation",
    "IsolationReason",
    "IsolationStatus",
    "Lifetime",
    "Limits",
    "MetadataChange",
    "Mount",
    "Network",
    "NetworkMode",
    "Offsets",
    "Outcome",
    "Output",
    "RegistryCredentials",
    "Route",
    "Sandbox",
    "SandboxState",
    "Secret",
    "Snapshot",
    "Spec",
    "Volume",
    "VolumeMount",
    "Workspace",
    "secret_from_env",
]
