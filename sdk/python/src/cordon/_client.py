"""A client of one supervisor."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from cordon._connection import Connection
from cordon._errors import DEFAULT_SOCKET
from cordon._sandbox import Sandbox
from cordon._secrets import refuse_env_sources
from cordon._units import parse_size
from cordon.v1 import image_pb2, sandbox_pb2, snapshot_pb2
from cordon.v1.changes_pb2 import ChangeSet, ListChangeSetsRequest
from cordon.v1.supervisor_pb2 import LaunchRequest, ListRequest
from cordon.v1.volume_pb2 import (
    CreateVolumeRequest,
    ListVolumesRequest,
    RemoveVolumeRequest,
    ResizeVolumeRequest,
    Volume,
)


class Client:
    """A connection to a supervisor, which is made at the first call. Threads may share it.

    socket is by default $CORDON_SOCKET, or /run/cordon/supervisor.sock. reconnect is how many seconds a command
    waits for a supervisor that is restarting. supctl is the program to run for profiles and git credentials, by
    default the one on the PATH.
    """

    def __init__(
        self, socket: str | os.PathLike[str] = "", *, reconnect: float = 30, supctl: str | os.PathLike[str] = ""
    ) -> None:
        path = os.fspath(socket) or os.environ.get("CORDON_SOCKET") or DEFAULT_SOCKET
        self._api = Connection(path, reconnect, os.fspath(supctl))
        self.stub = self._api.stub
        """The generated stub, for the calls that have no method here. It raises gRPC's own errors."""

    def launch(
        self,
        spec: sandbox_pb2.Spec | Mapping[str, object] | None = None,
        *,
        profiles: Sequence[str] = (),
        git_credentials: bool | None = None,
    ) -> Sandbox:
        """Builds a sandbox, or fails and leaves nothing. Host paths must be absolute.

        With no spec it has no network, and an empty, private workspace.

        profiles are added as by supctl's --profile, and what the spec sets wins. git_credentials lets git use the
        user's credentials, which stay outside, for the workspace's remotes that the sandbox may reach. By default
        that happens only with network.git_push, and if no secret of the spec is a git remote's. Both run supctl.
        """
        if isinstance(profiles, str):
            raise TypeError(f"profiles: want a list, not the string {profiles!r}")
        spec = _checked(spec or {})
        if git_credentials is None and spec.network.git_push and not any(s.HasField("git") for s in spec.secrets):
            git_credentials = True
        notices: Sequence[str] = ()
        if profiles or git_credentials:
            args = ["spec", f"--git-credentials={bool(git_credentials)}", *(f"--profile={name}" for name in profiles)]
            message, notices = self._api.supctl.call(args, spec, spec)
            spec = sandbox_pb2.Spec.FromString(message)
        with self._api.errors():
            record: sandbox_pb2.Sandbox = self.stub.Launch(LaunchRequest(spec=spec)).sandbox
        if spec.lifetime.ends_with_client:
            self._api.ties.add(record.id)
        return Sandbox(self._api, record.id, (*notices, *record.notices), git_credentials)

    def sandbox(self, ref: str) -> Sandbox:
        """Returns a handle on a sandbox that exists, given its id, a prefix of that, or its name. It makes no call."""
        return Sandbox(self._api, ref)

    def list(self, labels: Mapping[str, str] | None = None) -> Sequence[sandbox_pb2.Sandbox]:
        """Lists the caller's live and stopped sandboxes that have all of the labels, oldest first."""
        with self._api.errors():
            return tuple(self.stub.List(ListRequest(labels=labels)).sandboxes)

    def change_sets(self) -> Sequence[ChangeSet]:
        """Lists the caller's held files and copy-on-write changes, by sandbox, oldest first. They outlast teardown."""
        with self._api.errors():
            return tuple(self.stub.ListChangeSets(ListChangeSetsRequest()).change_sets)

    def create_volume(self, name: str, size_bytes: int | str = 0, *, labels: Mapping[str, str] | None = None) -> Volume:
        """Makes an empty volume, which with no size grows between uses. A spec's volumes makes those that it lacks."""
        size = parse_size(size_bytes) if isinstance(size_bytes, str) else size_bytes
        request = CreateVolumeRequest(name=name, size_bytes=size, labels=labels)
        with self._api.errors():
            volume: Volume = self.stub.CreateVolume(request).volume
        return volume

    def volumes(self, labels: Mapping[str, str] | None = None) -> Sequence[Volume]:
        """Lists the caller's volumes that have all of labels, by name."""
        with self._api.errors():
            return tuple(self.stub.ListVolumes(ListVolumesRequest(labels=labels)).volumes)

    def resize_volume(self, name: str, size_bytes: int | str) -> Volume:
        """Enlarges a volume that no sandbox uses, to a size such as "4GiB"."""
        size = parse_size(size_bytes) if isinstance(size_bytes, str) else size_bytes
        with self._api.errors():
            volume: Volume = self.stub.ResizeVolume(ResizeVolumeRequest(name=name, size_bytes=size)).volume
        return volume

    def remove_volume(self, name: str) -> None:
        """Deletes a volume that no sandbox uses, with its files."""
        with self._api.errors():
            self.stub.RemoveVolume(RemoveVolumeRequest(name=name))

    def snapshots(self, labels: Mapping[str, str] | None = None) -> Sequence[snapshot_pb2.Snapshot]:
        """Lists the caller's snapshots that have all of labels, by name. A spec's from_snapshot starts from one."""
        with self._api.errors():
            return tuple(self.stub.ListSnapshots(snapshot_pb2.ListSnapshotsRequest(labels=labels)).snapshots)

    def update_snapshot(self, name: str, metadata: sandbox_pb2.MetadataChange) -> snapshot_pb2.Snapshot:
        """Changes a snapshot's labels and annotations."""
        request = snapshot_pb2.UpdateSnapshotRequest(name=name, metadata=metadata)
        with self._api.errors():
            snapshot: snapshot_pb2.Snapshot = self.stub.UpdateSnapshot(request).snapshot
        return snapshot

    def remove_snapshot(self, name: str) -> None:
        """Deletes a snapshot. What was made from it is unharmed."""
        with self._api.errors():
            self.stub.RemoveSnapshot(snapshot_pb2.RemoveSnapshotRequest(name=name))

    def push_snapshot(
        self, name: str, reference: str, *, credentials: image_pb2.RegistryCredentials | None = None
    ) -> str:
        """Writes a snapshot to a registry, as REGISTRY/NAME[:TAG], and returns a reference to it by digest."""
        request = snapshot_pb2.PushSnapshotRequest(name=name, reference=reference, credentials=credentials)
        with self._api.errors():
            pushed: str = self.stub.PushSnapshot(request).reference
        return pushed

    def pull_snapshot(
        self, reference: str, name: str, *, credentials: image_pb2.RegistryCredentials | None = None
    ) -> snapshot_pb2.Snapshot:
        """Fetches a snapshot that was pushed to a registry, and stores it under a name that is not in use."""
        image = sandbox_pb2.Image(reference=reference)
        call = self.stub.PullImage(image_pb2.PullImageRequest(image=image, refresh=True, credentials=credentials))
        *_, last = self._api.responses(call, image_pb2.PullImageResponse)
        request = snapshot_pb2.ImportSnapshotRequest(digest=last.image.digest, name=name)
        with self._api.errors():
            snapshot: snapshot_pb2.Snapshot = self.stub.ImportSnapshot(request).snapshot
        return snapshot

    def close(self) -> None:
        """Kills this client's commands, and ends the sandboxes that it launched with lifetime.ends_with_client."""
        for close in self._api.closers.copy():
            close()
        self._api.ties.close()
        self._api.lifelines.close_all()
        self._api.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(spec: sandbox_pb2.Spec | Mapping[str, Any]) -> sandbox_pb2.Spec:
    if isinstance(spec, Mapping):
        if "profiles" in spec:
            raise ValueError("spec.profiles: use launch(spec, profiles=[...])")
        spec = sandbox_pb2.Spec(**spec)
    refuse_env_sources(spec.secrets, "spec.secrets")
    refuse_env_sources(spec.routes, "spec.routes")
    # A constructor refuses a string for a list, but extend does not.
    for name in ("allow", "deny", "allow_private"):
        rules = getattr(spec.network, name)
        if len(rules) > 1 and all(len(rule) == 1 for rule in rules):
            raise TypeError(f"network.{name}: want a list of rules, not the string {''.join(rules)!r}")
    return spec
