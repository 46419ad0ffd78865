"""A handle on one sandbox."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self, cast

from google.protobuf.descriptor import Descriptor

from cordon._command import MAX_OUTPUT_BYTES, Command, ExecResult
from cordon._connection import Connection
from cordon._detached import DetachedCommand
from cordon._errors import CordonError
from cordon._fields import read_fields
from cordon._forward import Forward
from cordon._input import Data, chunks
from cordon._secrets import read_again, refuse_env_sources
from cordon._units import Time, limit
from cordon.v1 import changes_pb2, command_pb2, files_pb2, git_pb2, isolation_pb2, sandbox_pb2, supervisor_pb2
from cordon.v1.event_pb2 import Event
from cordon.v1.network_pb2 import Counters
from cordon.v1.route_pb2 import HostSecret, RotateSecretRequest, Secret
from cordon.v1.snapshot_pb2 import SaveSnapshotRequest, Snapshot

Path = str | bytes | os.PathLike[str]
"""Absolute inside the sandbox, or relative to the workspace."""

Argv = str | Sequence[Path]
"""A script for /bin/sh, or a program and its arguments."""

Terminal = bool | tuple[int, int]
"""A terminal's columns and rows. True is 80 by 24, and False means pipes."""

Secrets = Mapping[str, str | Secret]
"""The tokens of secrets and routes, or their sources, by name."""

LifetimeLike = sandbox_pb2.Lifetime | Mapping[str, Any]
"""A lifetime, or its fields."""


@dataclass(frozen=True)
class FileEntry:
    """A file at one moment. The workload chose its name, which is not safe to print or to use on the host."""

    path: str
    type: files_pb2.FileType
    size_bytes: int
    mode: int
    modify_time: datetime
    link_target: str
    uid: int = 0
    gid: int = 0
    owner: str = ""
    """The owner's name in the sandbox, if it has one."""
    group: str = ""
    attributes: Mapping[str, bytes] = field(default_factory=dict, hash=False)
    """The extended attributes, named without their prefix "user."."""


@dataclass(frozen=True)
class FileEvent:
    """A change in a watched directory, to which its name is relative. It has no entry if the file had gone."""

    type: files_pb2.FileEventType
    name: str
    entry: FileEntry | None


class Sandbox:
    """A handle on a sandbox, from Client.launch or Client.sandbox.

    Leaving a `with` block tears it down, or stops it if it is kept.
    """

    def __init__(
        self, api: Connection, ref: str, notices: Sequence[str] = (), git_credentials: bool | None = None
    ) -> None:
        # To some calls, no name means every sandbox.
        if not ref:
            raise ValueError("a sandbox's id or name is required")
        self._api = api
        self.id = ref
        """Its id, or whatever was given to Client.sandbox."""
        self.notices = tuple(notices)
        """What supctl and the supervisor have had to say: about the spec, and after an end, about the results."""
        self._git_credentials = git_credentials
        self._forwards: list[Forward] = []

    def exec(
        self,
        argv: Argv,
        *,
        stdin: Data | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] = "",
        timeout: Time | None = None,
        user: str = "",
        merge_stderr: bool = False,
        terminal: Terminal = False,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
    ) -> ExecResult:
        """Runs a command to its end, as spawn and then Command.wait would. A KeyboardInterrupt aborts it."""
        with self.spawn(
            argv,
            stdin=stdin,
            env=env,
            cwd=cwd,
            timeout=timeout,
            user=user,
            merge_stderr=merge_stderr,
            terminal=terminal,
            open_stdin=False,
        ) as command:
            return command.wait(max_output_bytes=max_output_bytes)

    def spawn(
        self,
        argv: Argv,
        *,
        stdin: Data | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] = "",
        timeout: Time | None = None,
        user: str = "",
        merge_stderr: bool = False,
        terminal: Terminal = False,
        open_stdin: bool | None = None,
    ) -> Command:
        """Starts a command, to read its output as it comes.

        env adds to the sandbox's variables; nothing comes from this process. After timeout seconds the command
        and its descendants are killed, which unlike an abort leaves a result. If stdin raises, it is aborted.
        user is USER or USER:GROUP of the image, in a sandbox whose commands are root.
        merge_stderr is 2>&1: all output arrives as stdout, in the order of its writing. So it does on a terminal.
        open_stdin keeps the input open for Command.write, as a terminal does by default.
        """
        if stdin is not None and open_stdin:
            raise ValueError("give only one of stdin and open_stdin")
        closed = stdin is None and not (bool(terminal) if open_stdin is None else open_stdin)
        start = supervisor_pb2.ExecStart(
            sandbox=self.id,
            command=_describe(argv, env, cwd, timeout, user, merge_stderr, terminal),
            request_id=str(uuid.uuid4()),
            empty_stdin=closed and not terminal,
        )
        return Command(self._api, start, b"" if closed else stdin)

    def spawn_detached(
        self,
        argv: Argv,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] = "",
        timeout: Time | None = None,
        user: str = "",
        merge_stderr: bool = False,
        terminal: Terminal = False,
        open_stdin: bool = False,
    ) -> DetachedCommand:
        """Starts a command that outlives this client. If it could not start, waiting for it says why."""
        command = _describe(argv, env, cwd, timeout, user, merge_stderr, terminal)
        request = supervisor_pb2.StartCommandRequest(sandbox=self.id, command=command, open_stdin=open_stdin)
        with self._api.errors():
            return self.command(self._api.stub.StartCommand(request).command.id)

    def command(self, command_id: str) -> DetachedCommand:
        """Returns a handle on a detached command that exists. It makes no call."""
        return DetachedCommand(self._api, self.id, command_id)

    def commands(self) -> Sequence[command_pb2.CommandInfo]:
        """Lists the sandbox's commands, oldest first. One that has ended has a result."""
        with self._api.errors():
            return tuple(self._api.stub.ListCommands(supervisor_pb2.ListCommandsRequest(sandbox=self.id)).commands)

    def forward(
        self,
        port: int,
        *,
        host: str = "127.0.0.1",
        local_port: int = 0,
        on_error: Callable[[Exception], object] | None = None,
    ) -> Forward:
        """Makes a port on the sandbox's loopback reachable here, until close, stop, teardown or the client's close.

        It listens at host and local_port, by default a free one. on_error is told, in another thread, why a
        connection could not be carried, such as PORT_UNREACHABLE. That connection is reset.
        """
        if not 1 <= port <= 65535:
            raise ValueError(f"want a port from 1 to 65535, not {port}")
        # By id, since a later sandbox may take the name.
        start = supervisor_pb2.ForwardStart(sandbox=self.get().id, port=port)
        # To bind, an empty host means every address.
        forward = Forward(self._api, start, (host or "127.0.0.1", local_port), on_error)
        self._forwards.append(forward)
        return forward

    def read_file(self, path: Path, *, offset: int = 0, length: int | None = None, user: str = "") -> bytes:
        """Reads a regular file, or at most length bytes of it from offset on.

        In each file call, user is USER or USER:GROUP to act as, in a sandbox whose commands are root. A relative
        path then starts at that user's home.
        """
        return b"".join(self.stream_file(path, offset=offset, length=length, user=user))

    def stream_file(self, path: Path, *, offset: int = 0, length: int | None = None, user: str = "") -> Iterator[bytes]:
        """Reads a regular file in pieces."""
        request = files_pb2.ReadFileRequest(
            sandbox=self.id, path=os.fsencode(path), user=user, offset=offset, length=_positive("length", length)
        )
        call = self._api.stub.ReadFile(request)
        for response in self._api.responses(call, files_pb2.ReadFileResponse):
            if response.data:
                yield response.data

    def write_file(
        self,
        path: Path,
        data: Data,
        *,
        mode: int | None = None,
        owner: str = "",
        attributes: Mapping[str, bytes] | None = None,
        user: str = "",
    ) -> FileEntry:
        """Replaces a file in one step, or not at all, and makes its missing directories. owner is as in change_file."""
        start = files_pb2.WriteFileStart(
            sandbox=self.id, path=os.fsencode(path), mode=mode, owner=owner, attributes=attributes, user=user
        )
        failures: list[Exception] = []

        def requests() -> Iterator[files_pb2.WriteFileRequest]:
            yield files_pb2.WriteFileRequest(start=start)
            try:
                for chunk in chunks(data):
                    yield files_pb2.WriteFileRequest(data=chunk)
            except Exception as error:
                # This is gRPC's thread. With no end, the supervisor refuses the file.
                failures.append(error)
            else:
                yield files_pb2.WriteFileRequest(end=files_pb2.WriteFileEnd())

        try:
            with self._api.errors():
                return _entry(self._api.stub.WriteFile(requests()).info)
        except CordonError:
            if failures:
                raise failures[0] from None
            raise

    def list_files(
        self, path: Path = ".", *, all_types: bool = False, depth: int | None = None, user: str = ""
    ) -> Iterator[FileEntry]:
        """Yields the regular files, at any depth by default, in no order; with all_types, directories and links too."""
        request = files_pb2.ListFilesRequest(
            sandbox=self.id, path=os.fsencode(path), all_types=all_types, depth=_positive("depth", depth), user=user
        )
        for response in self._api.responses(self._api.stub.ListFiles(request), files_pb2.ListFilesResponse):
            yield from map(_entry, response.files)

    def stat(self, path: Path, *, no_follow: bool = False, user: str = "") -> FileEntry:
        """Describes what a path leads to, or with no_follow a link there."""
        request = files_pb2.StatRequest(sandbox=self.id, path=os.fsencode(path), no_follow=no_follow, user=user)
        with self._api.errors():
            return _entry(self._api.stub.Stat(request).info)

    def remove(self, path: Path, *, recursive: bool = False, user: str = "") -> None:
        """Removes a file, a link or an empty directory; with recursive, also one that holds more."""
        request = files_pb2.RemoveRequest(sandbox=self.id, path=os.fsencode(path), recursive=recursive, user=user)
        with self._api.errors():
            self._api.stub.Remove(request)

    def rename(self, path: Path, new_path: Path, *, user: str = "") -> FileEntry:
        """Renames a file or a directory within one mount."""
        request = files_pb2.RenameRequest(
            sandbox=self.id, path=os.fsencode(path), new_path=os.fsencode(new_path), user=user
        )
        with self._api.errors():
            return _entry(self._api.stub.Rename(request).info)

    def change_file(self, path: Path, *, mode: int | None = None, owner: str = "", user: str = "") -> FileEntry:
        """Changes the mode or the owner of what a path leads to.

        owner is USER, USER:GROUP or :GROUP. To give a file away, user must be root.
        """
        request = files_pb2.ChangeFileRequest(
            sandbox=self.id, path=os.fsencode(path), mode=mode, owner=owner, user=user
        )
        with self._api.errors():
            return _entry(self._api.stub.ChangeFile(request).info)

    def watch_files(self, path: Path = ".", *, recursive: bool = False, user: str = "") -> Iterator[FileEvent]:
        """Returns once a directory is being watched. The watch lasts until its iterator is dropped."""
        request = files_pb2.WatchFilesRequest(sandbox=self.id, path=os.fsencode(path), recursive=recursive, user=user)
        responses = self._api.responses(self._api.stub.WatchFiles(request), files_pb2.WatchFilesResponse)
        next(responses)
        return (
            FileEvent(event.type, os.fsdecode(event.name), _entry(event.info) if event.HasField("info") else None)
            for response in responses
            for event in response.events
        )

    def update_policy(
        self,
        *,
        allow: Sequence[str] = (),
        revoke: Sequence[str] = (),
        deny: Sequence[str] = (),
        allow_private: Sequence[str] = (),
        duration: Time | None = None,
        secrets: Sequence[HostSecret | Mapping[str, object]] = (),
        git_push: Sequence[str] = (),
        replace: bool = False,
        mode: Literal["allowlist", "public"] | None = None,
        git_credentials: bool | None = None,
    ) -> supervisor_pb2.UpdatePolicyResponse:
        """Changes the network rules in one step. When it returns, connections that they forbid have been cut.

        The added allow rules last for duration, by default for the sandbox's life. secrets are for commands that
        start afterwards. git_push has patterns of branches that git may push to. git_credentials is as in
        Client.launch; by default it is as at the launch, or else true with git_push.

        With replace, allow, deny, allow_private and secrets are the whole policy, and mode can change. Logins, git
        remotes and the operator's secrets stay.
        """
        rules = {"allow": allow, "revoke": revoke, "deny": deny, "allow_private": allow_private, "git_push": git_push}
        fields = read_fields(
            cast(Descriptor, supervisor_pb2.UpdatePolicyRequest.DESCRIPTOR),
            {**rules, "secrets": secrets, "replace": replace, "mode": mode},
            "policy",
        )
        request = supervisor_pb2.UpdatePolicyRequest(sandbox=self.id, duration=limit(duration), **fields)
        refuse_env_sources(request.secrets, "secrets")
        lends = self._git_credentials if git_credentials is None else git_credentials
        if lends or (lends is None and git_push):
            spec = self.get().spec
            if lends or not any(secret.HasField("git") for secret in (*spec.secrets, *request.secrets)):
                message, notices = self._api.supctl.call(["update-policy"], request, spec)
                policy = supervisor_pb2.UpdatePolicyResponse.FromString(message).policy
                return supervisor_pb2.UpdatePolicyResponse(policy=policy, notices=notices)
        with self._api.errors():
            response: supervisor_pb2.UpdatePolicyResponse = self._api.stub.UpdatePolicy(request)
        return response

    def rotate_secret(
        self, name: str, *, value: str | None = None, file: str | os.PathLike[str] | None = None
    ) -> Sequence[str]:
        """Replaces the token of a secret or a route, and returns any notices. By default its file is read again."""
        request = RotateSecretRequest(sandbox=self.id, route=name)
        if value is not None or file is not None:
            request.secret.CopyFrom(Secret(value=value, file=None if file is None else os.fspath(file)))
        with self._api.errors():
            return tuple(self._api.stub.RotateSecret(request).notices)

    def diff(
        self, *, paths: Sequence[Path] | None = None, patch: bool = False, to: str | os.PathLike[str] = ""
    ) -> changes_pb2.DiffChangesResponse:
        """Lists the held files, or the changes to a copy-on-write workspace. It also works after teardown.

        paths, which are relative to the workspace, narrow it. patch fills in each change's patch. to is the
        absolute path of a host directory to use in place of the workspace.
        """
        request = changes_pb2.DiffChangesRequest(sandbox=self.id, paths=_paths(paths), patch=patch, to=os.fspath(to))
        whole = changes_pb2.DiffChangesResponse()
        for response in self._api.responses(self._api.stub.DiffChanges(request), changes_pb2.DiffChangesResponse):
            whole.MergeFrom(response)
        return whole

    def apply(
        self,
        *,
        paths: Sequence[Path] | None = None,
        digest: str = "",
        force: bool = False,
        to: str | os.PathLike[str] = "",
    ) -> changes_pb2.ApplyChangesResponse:
        """Writes those changes to the host. Everything is checked before anything is written.

        The error is CONFLICT if they are no longer those of a diff's digest, or without force, if the host has
        changed the same files.
        """
        request = changes_pb2.ApplyChangesRequest(
            sandbox=self.id, paths=_paths(paths), digest=digest, force=force, to=os.fspath(to)
        )
        with self._api.errors():
            response: changes_pb2.ApplyChangesResponse = self._api.stub.ApplyChanges(request)
        return response

    def discard(self) -> None:
        """Drops the changes of a sandbox that has ended, for good."""
        with self._api.errors():
            self._api.stub.DiscardChanges(changes_pb2.DiscardChangesRequest(sandbox=self.id))

    def export_git(self) -> git_pb2.ExportGitResponse:
        """Hands the sandbox's commits to the host's repository, as teardown does, and says what has arrived."""
        with self._api.errors():
            response: git_pb2.ExportGitResponse = self._api.stub.ExportGit(git_pb2.ExportGitRequest(sandbox=self.id))
        return response

    def counters(self) -> Counters:
        """Reads the traffic with each host, and what was refused."""
        with self._api.errors():
            counters: Counters = self._api.stub.GetCounters(supervisor_pb2.GetCountersRequest(sandbox=self.id)).counters
        return counters

    def events(self, *, follow: bool = False, after: Event | None = None) -> Iterator[Event]:
        """Yields the events that are still kept, oldest first; with follow, new ones up to the sandbox's last."""
        cursor = {} if after is None else {after.sandbox_id: after.sequence}
        call = self._api.stub.WatchEvents(
            supervisor_pb2.WatchEventsRequest(sandbox=self.id, follow=follow, after=cursor)
        )
        for response in self._api.responses(call, supervisor_pb2.WatchEventsResponse):
            yield response.event

    def isolation(self) -> isolation_pb2.Isolation:
        """Reads the confinement back from the kernel. If the supervisor cannot be asked, the status is UNKNOWN."""
        request = supervisor_pb2.GetIsolationRequest(sandbox=self.id)
        try:
            with self._api.errors():
                report: isolation_pb2.Isolation = self._api.stub.GetIsolation(request).isolation
        except CordonError as error:
            return isolation_pb2.Isolation(
                status=isolation_pb2.ISOLATION_STATUS_UNKNOWN,
                reason=isolation_pb2.ISOLATION_REASON_UNREACHABLE,
                message=error.message,
            )
        return report

    def get(self) -> sandbox_pb2.Sandbox:
        """Returns the supervisor's record: the state, the spec and the rules in force."""
        with self._api.errors():
            record: sandbox_pb2.Sandbox = self._api.stub.Get(supervisor_pb2.GetRequest(sandbox=self.id)).sandbox
        return record

    def update(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        remove_labels: Sequence[str] = (),
        annotations: Mapping[str, str] | None = None,
        remove_annotations: Sequence[str] = (),
        lifetime: LifetimeLike | None = None,
    ) -> sandbox_pb2.Sandbox:
        """Changes the labels, annotations and lifetime in one step, and returns the record.

        Keys that are not named stay as they are. lifetime replaces the whole lifetime, but for ends_with_client.
        """
        change = sandbox_pb2.MetadataChange(
            labels=labels, remove_labels=remove_labels, annotations=annotations, remove_annotations=remove_annotations
        )
        request = supervisor_pb2.UpdateSandboxRequest(sandbox=self.id, metadata=change, lifetime=_lifetime(lifetime))
        with self._api.errors():
            record: sandbox_pb2.Sandbox = self._api.stub.UpdateSandbox(request).sandbox
        return record

    def pause(self) -> None:
        """Freezes the sandbox's commands, and refuses new ones until resume."""
        with self._api.errors():
            self._api.stub.Pause(supervisor_pb2.PauseRequest(sandbox=self.id))

    def resume(self) -> None:
        """Undoes pause. If the end time has passed, give the sandbox another lifetime first."""
        with self._api.errors():
            self._api.stub.Resume(supervisor_pb2.ResumeRequest(sandbox=self.id))

    def stop(self, *, files_only: bool = False) -> supervisor_pb2.StopSandboxResponse:
        """Ends the run of a sandbox that was launched with keep, and leaves its files. It may be repeated.

        Its processes get SIGTERM, and are killed after 10 s. Under gVisor they are saved instead, and go on at the
        next start, unless files_only is set.
        """
        request = supervisor_pb2.StopSandboxRequest(sandbox=self.id, files_only=files_only)
        with self._api.errors():
            response: supervisor_pb2.StopSandboxResponse = self._api.stub.StopSandbox(request)
        self._ended(response.sandbox)
        return response

    def start(
        self,
        *,
        secrets: Secrets | None = None,
        git_credentials: bool | None = None,
        lifetime: LifetimeLike | None = None,
        files_only: bool = False,
    ) -> sandbox_pb2.Sandbox:
        """Starts a stopped sandbox again, and returns its record. It does nothing to one that is running.

        No secret is stored. One from a file or from secret_from_env is read again, and any other must be in secrets.
        git_credentials is as in Client.launch; by default it is as at the launch, or else true with network.git_push.
        lifetime replaces the sandbox's. files_only discards the processes that were saved.
        """
        request = supervisor_pb2.StartSandboxRequest(lifetime=_lifetime(lifetime), files_only=files_only)
        self._fill(request, secrets, git_credentials)
        with self._api.errors():
            record: sandbox_pb2.Sandbox = self._api.stub.StartSandbox(request).sandbox
        self._note(record.notices)
        return record

    def fork(
        self,
        count: int = 1,
        *,
        secrets: Secrets | None = None,
        git_credentials: bool | None = None,
        lifetime: LifetimeLike | None = None,
        metadata: sandbox_pb2.MetadataChange | None = None,
        files_only: bool = False,
    ) -> Sequence["Sandbox"]:
        """Launches copies with the files and the rules that the sandbox has at one instant: all of them, or none.

        The sandbox needs keep or disk_bytes, and the forks of a kept one are kept. They get a running sandbox's
        secrets; for a stopped one, the arguments are as in start. lifetime and metadata say how they differ from it.
        Under gVisor they get its processes, unless files_only is set.
        """
        # To the API, no count means one.
        if count < 1:
            raise ValueError(f"want a count of at least 1, not {count}")
        request = supervisor_pb2.ForkRequest(
            count=count, lifetime=_lifetime(lifetime), metadata=metadata, files_only=files_only
        )
        self._fill(request, secrets, git_credentials)
        with self._api.errors():
            records = self._api.stub.Fork(request).sandboxes
        return tuple(Sandbox(self._api, record.id, record.notices, self._git_credentials) for record in records)

    def save_snapshot(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        files_only: bool = False,
    ) -> Snapshot:
        """Stores the sandbox's own files, as they are at one instant. It needs keep or disk_bytes.

        Under gVisor the snapshot has its processes too, unless files_only is set.
        """
        request = SaveSnapshotRequest(
            sandbox=self.id, name=name, labels=labels, annotations=annotations, files_only=files_only
        )
        with self._api.errors():
            snapshot: Snapshot = self._api.stub.SaveSnapshot(request).snapshot
        return snapshot

    def teardown(self) -> supervisor_pb2.TeardownResponse:
        """Kills everything in the sandbox and removes it, with its disk even if it is kept.

        Returns the final record and counters, and may be repeated.
        """
        self._close_forwards()
        request = supervisor_pb2.TeardownRequest(sandbox=self.id)
        with self._api.errors():
            response: supervisor_pb2.TeardownResponse = self._api.stub.Teardown(request)
        self._ended(response.sandbox)
        return response

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_forwards()
        try:
            record = self.get()
            # By id, since a kept sandbox may take the name meanwhile.
            same = Sandbox(self._api, record.id)
            self._note((same.stop(files_only=True) if record.spec.keep else same.teardown()).sandbox.notices)
        except CordonError as error:
            # It has been torn down, perhaps so long ago that its record has gone too.
            if error.reason not in ("SANDBOX_NOT_RUNNING", "SANDBOX_NOT_FOUND"):
                raise

    def _fill(
        self,
        request: supervisor_pb2.StartSandboxRequest | supervisor_pb2.ForkRequest,
        given: Secrets | None,
        git_credentials: bool | None,
    ) -> None:
        """Gives a request the sandbox's id, and the secrets that the supervisor does not have."""
        record = self.get()
        request.sandbox, spec = record.id, record.spec
        for name, secret in (given or {}).items():
            request.secrets[name].CopyFrom(Secret(value=secret) if isinstance(secret, str) else secret)
        # One that is ending will have stopped by the time that it is started.
        if record.state not in (sandbox_pb2.SANDBOX_STATE_STOPPED, sandbox_pb2.SANDBOX_STATE_ENDING):
            return
        for name, secret in read_again(spec, request.secrets).items():
            request.secrets[name].CopyFrom(secret)
        remotes = {s.name for s in spec.secrets if s.HasField("git") and s.secret.HasField("value")}
        remotes -= set(request.secrets)
        lends = self._git_credentials if git_credentials is None else git_credentials
        if remotes and (lends or (lends is None and spec.network.git_push)):
            spec.ClearField("secrets")
            message, notices = self._api.supctl.call(["spec", "--git-credentials=true"], spec, spec)
            request.remotes.extend(s for s in sandbox_pb2.Spec.FromString(message).secrets if s.name in remotes)
            self._note(notices)

    def _close_forwards(self) -> None:
        while self._forwards:
            self._forwards.pop().close()

    def _ended(self, record: sandbox_pb2.Sandbox) -> None:
        self._close_forwards()
        self._api.ties.discard(record.id)
        self._note(record.notices)

    def _note(self, notices: Sequence[str]) -> None:
        self.notices += tuple(notice for notice in notices if notice not in self.notices)


def _describe(
    argv: Argv,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str],
    timeout: Time | None,
    user: str,
    merge_stderr: bool,
    terminal: Terminal,
) -> command_pb2.Command:
    words = ["/bin/sh", "-c", argv] if isinstance(argv, str) else argv
    columns, rows = (0, 0) if isinstance(terminal, bool) else terminal
    return command_pb2.Command(
        argv=[os.fsencode(word) for word in words],
        env=env,
        cwd=os.fspath(cwd),
        timeout=limit(timeout),
        user=user,
        merge_stderr=merge_stderr,
        terminal=command_pb2.TerminalSize(columns=columns, rows=rows) if terminal else None,
    )


def _lifetime(lifetime: LifetimeLike | None) -> sandbox_pb2.Lifetime | None:
    return sandbox_pb2.Lifetime(**lifetime) if isinstance(lifetime, Mapping) else lifetime


def _paths(paths: Sequence[Path] | None) -> list[str]:
    if isinstance(paths, str | bytes):
        raise TypeError("paths: want a list, not a string")
    names = [os.fsdecode(path) for path in paths or ()]
    # To the API, no paths means all of them.
    if paths is not None and not names:
        raise ValueError("paths: want at least one path; for all changes, leave it out")
    return names


def _positive(name: str, most: int | None) -> int:
    # To the API, 0 means no limit.
    if most is not None and most < 1:
        raise ValueError(f"{name}: want a number that is at least 1, not {most}")
    return most or 0


def _entry(info: files_pb2.FileInfo) -> FileEntry:
    return FileEntry(
        path=os.fsdecode(info.path),
        type=info.type,
        size_bytes=info.size_bytes,
        mode=info.mode,
        modify_time=info.modify_time.ToDatetime(UTC),
        link_target=os.fsdecode(info.link_target),
        uid=info.uid,
        gid=info.gid,
        owner=info.owner,
        group=info.group,
        attributes=dict(info.attributes),
    )
