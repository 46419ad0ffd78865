"""A handle on one sandbox."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from google.protobuf.duration_pb2 import Duration

from cordon._command import MAX_OUTPUT_BYTES, Command, ExecResult
from cordon._connection import Connection
from cordon._errors import CordonError
from cordon._input import Data, chunks
from cordon.v1 import command_pb2, files_pb2, isolation_pb2, sandbox_pb2, supervisor_pb2
from cordon.v1.event_pb2 import Event
from cordon.v1.network_pb2 import Counters

Path = str | bytes | os.PathLike[str]
"""Absolute inside the sandbox, or relative to the workspace."""

Argv = str | Sequence[Path]
"""A script for /bin/sh, or a program and its arguments."""


@dataclass(frozen=True)
class FileEntry:
    """A file at one moment. The workload chose its name, which is not safe to print or to use on the host."""

    path: str
    type: files_pb2.FileType
    size_bytes: int
    mode: int
    modify_time: datetime
    link_target: str


class Sandbox:
    """A handle on a sandbox, from Client.launch or Client.sandbox. Leaving a `with` block tears it down."""

    def __init__(self, api: Connection, ref: str, notices: Sequence[str] = ()) -> None:
        # To some calls, no name means every sandbox.
        if not ref:
            raise ValueError("a sandbox's id or name is required")
        self._api = api
        self.id = ref
        """Its id, or whatever was given to Client.sandbox."""
        self.notices = tuple(notices)
        """What the supervisor had to say about the spec."""

    def exec(
        self,
        argv: Argv,
        *,
        stdin: Data | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] = "",
        timeout: float | None = None,
        merge_stderr: bool = False,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
    ) -> ExecResult:
        """Runs a command to its end, as spawn and then Command.wait would. A KeyboardInterrupt aborts it."""
        with self.spawn(argv, stdin=stdin, env=env, cwd=cwd, timeout=timeout, merge_stderr=merge_stderr) as command:
            return command.wait(max_output_bytes=max_output_bytes)

    def spawn(
        self,
        argv: Argv,
        *,
        stdin: Data | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] = "",
        timeout: float | None = None,
        merge_stderr: bool = False,
    ) -> Command:
        """Starts a command, to read its output as it comes.

        env adds to the sandbox's variables; nothing comes from this process. After timeout seconds the command
        and its descendants are killed, which unlike an abort leaves a result. If stdin raises, it is aborted.
        merge_stderr is 2>&1: all output arrives as stdout, in the order of its writing.
        """
        words = ["/bin/sh", "-c", argv] if isinstance(argv, str) else argv
        command = command_pb2.Command(
            argv=[os.fsencode(word) for word in words],
            env=env,
            cwd=os.fspath(cwd),
            timeout=_duration(timeout),
            merge_stderr=merge_stderr,
        )
        return Command(self._api, self.id, command, stdin)

    def read_file(self, path: Path) -> bytes:
        """Reads the whole of a regular file."""
        return b"".join(self.stream_file(path))

    def stream_file(self, path: Path) -> Iterator[bytes]:
        """Reads a regular file in pieces."""
        call = self._api.stub.ReadFile(files_pb2.ReadFileRequest(sandbox=self.id, path=os.fsencode(path)))
        for response in self._api.responses(call, files_pb2.ReadFileResponse):
            if response.data:
                yield response.data

    def write_file(self, path: Path, data: Data, *, mode: int | None = None) -> FileEntry:
        """Replaces a file in one step, or not at all, and makes its missing directories."""
        start = files_pb2.WriteFileStart(sandbox=self.id, path=os.fsencode(path), mode=mode)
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

    def list_files(self, path: Path = ".", *, all_types: bool = False) -> Iterator[FileEntry]:
        """Yields the regular files at any depth, in no order; with all_types, directories and links too."""
        request = files_pb2.ListFilesRequest(sandbox=self.id, path=os.fsencode(path), all_types=all_types)
        for response in self._api.responses(self._api.stub.ListFiles(request), files_pb2.ListFilesResponse):
            yield from map(_entry, response.files)

    def update_policy(
        self,
        *,
        allow: Sequence[str] = (),
        revoke: Sequence[str] = (),
        deny: Sequence[str] = (),
        allow_private: Sequence[str] = (),
        duration: float | None = None,
    ) -> supervisor_pb2.UpdatePolicyResponse:
        """Changes the network rules in one step. When it returns, connections that they forbid have been cut.

        The added allow rules last for duration seconds, by default for the sandbox's life.
        """
        if any(isinstance(rules, str) for rules in (allow, revoke, deny, allow_private)):
            raise TypeError("want a list of rules, not a string")
        request = supervisor_pb2.UpdatePolicyRequest(
            sandbox=self.id,
            allow=allow,
            revoke=revoke,
            deny=deny,
            allow_private=allow_private,
            duration=_duration(duration),
        )
        with self._api.errors():
            response: supervisor_pb2.UpdatePolicyResponse = self._api.stub.UpdatePolicy(request)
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

    def teardown(self) -> supervisor_pb2.TeardownResponse:
        """Kills everything in the sandbox and removes it. Returns the final record and counters; may be repeated."""
        request = supervisor_pb2.TeardownRequest(sandbox=self.id)
        with self._api.errors():
            response: supervisor_pb2.TeardownResponse = self._api.stub.Teardown(request)
        self._api.ties.discard(response.sandbox.id)
        return response

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.teardown()
        except CordonError as error:
            # It ended so long ago that its record has gone too.
            if error.reason != "SANDBOX_NOT_FOUND":
                raise


def _duration(seconds: float | None) -> Duration | None:
    if seconds is None:
        return None
    # To the API, zero means no limit.
    if not 0 < seconds < float("inf"):
        raise ValueError(f"want a number of seconds above 0, not {seconds}")
    duration = Duration()
    duration.FromNanoseconds(max(1, round(seconds * 1e9)))
    return duration


def _entry(info: files_pb2.FileInfo) -> FileEntry:
    return FileEntry(
        path=os.fsdecode(info.path),
        type=info.type,
        size_bytes=info.size_bytes,
        mode=info.mode,
        modify_time=info.modify_time.ToDatetime(UTC),
        link_target=os.fsdecode(info.link_target),
    )
