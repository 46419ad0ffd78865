"""A command on an Exec stream."""

import codecs
import os
import queue
import socket
import threading
import time
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from signal import SIGTERM
from typing import Literal, NamedTuple, Self

import grpc

from cordon._connection import Connection
from cordon._errors import CordonError
from cordon._input import Data, Input
from cordon.v1 import command_pb2
from cordon.v1.network_pb2 import Denial, Failure
from cordon.v1.sandbox_pb2 import Usage
from cordon.v1.supervisor_pb2 import ExecRequest, ExecResponse, ExecStart, SignalCommandRequest

MAX_OUTPUT_BYTES = 16 << 20
_RETRY_INTERVAL = 0.05


class Output(NamedTuple):
    """A piece of a command's output. It can end within a UTF-8 character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class ExecResult:
    """How a command ended, with the output that had not been read. The API's Result describes the fields."""

    exit_code: int
    outcome: command_pb2.Outcome
    signal: int
    message: str
    wall_time: float
    usage: Usage
    denials: Sequence[Denial]
    failures: Sequence[Failure]
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Some output was beyond max_output_bytes. The cut is never inside a UTF-8 character."""

    @property
    def stdout(self) -> str:
        """Decoded as UTF-8."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Decoded as UTF-8."""
        return self.stderr_bytes.decode(errors="replace")


class Command:
    """A running command, from Sandbox.spawn. Iterate for its output; until that is read, it is held back.

    Leaving a `with` block aborts it. One thread may read while others call kill and abort.
    """

    def __init__(self, api: Connection, sandbox: str, command: command_pb2.Command, stdin: Data | None) -> None:
        self._api = api
        self._start = ExecStart(
            sandbox=sandbox, command=command, request_id=str(uuid.uuid4()), empty_stdin=stdin is None
        )
        self._input = Input(b"" if stdin is None else stdin)
        self._result: command_pb2.Result | None = None
        self._lock = threading.Lock()
        self._call: grpc.Call | None = None
        self._lifeline: socket.socket | None = None
        self._failure: BaseException | None = None
        self._output = self._follow()
        next(self._output, None)

    @property
    def id(self) -> str:
        """Its id in the sandbox, or "" if it could not start."""
        return self._start.command_id

    def __iter__(self) -> Iterator[Output]:
        """Leaving the loop leaves the command running, and a later loop or wait goes on from there."""
        for output in self._output:
            if output:
                yield output
        if self._result is None and self._failure:
            raise self._failure

    def wait(self, *, max_output_bytes: int = MAX_OUTPUT_BYTES) -> ExecResult:
        """Waits for the end, keeping the start of each stream. However the command ended, that is a result."""
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        cut: set[str] = set()
        for stream, data in self:
            room = max(0, max_output_bytes - len(kept[stream]))
            kept[stream] += data[:room]
            if len(data) > room:
                cut.add(stream)
        for name in cut:
            _trim_partial_character(kept[name])
        result = self._result
        assert result is not None
        return ExecResult(
            exit_code=result.exit_code,
            outcome=result.outcome,
            signal=result.signal,
            message=result.message,
            wall_time=result.wall_time.ToNanoseconds() / 1e9,
            usage=result.usage,
            denials=tuple(result.denials),
            failures=tuple(result.failures),
            stdout_bytes=bytes(kept["stdout"]),
            stderr_bytes=bytes(kept["stderr"]),
            truncated=bool(cut),
        )

    def kill(self, signal: int = SIGTERM) -> None:
        """Signals the command's process group. It does nothing once the command has ended."""
        if self._result is not None:
            return
        request = SignalCommandRequest(sandbox=self._start.sandbox, command_id=self.id, signal=signal)
        try:
            with self._api.errors():
                self._api.stub.SignalCommand(request)
        except CordonError as error:
            if error.reason != "COMMAND_NOT_FOUND":
                raise

    def abort(self) -> None:
        """Kills the command and its descendants, unless it has ended. Reading then fails with ABORTED."""
        self._fail(CordonError("ABORTED", "the command was aborted"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def _fail(self, failure: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or failure
            if self._call:
                self._call.cancel()
        self._replace_lifeline(None)

    def _replace_lifeline(self, line: socket.socket | None) -> None:
        with self._lock:
            earlier, self._lifeline = self._lifeline, line
            if self._failure:
                self._api.lifelines.close(line)
        self._api.lifelines.close(earlier)

    def _follow(self) -> Generator[Output | None, None, None]:
        """Yields None at each start or resumption, and otherwise output, up to the result."""
        # Not by the clock, or a process that was suspended would give up without a try.
        waited = 0.0
        while True:
            try:
                for output in self._attempt():
                    waited = 0
                    yield output
                self._replace_lifeline(None)
                return
            except BaseException as error:
                away = isinstance(error, CordonError) and error.reason in ("UNREACHABLE", "SHUTTING_DOWN")
                # A supervisor that means to come back leaves its socket.
                if self._failure or not away or waited >= self._api.reconnect or not os.path.exists(self._api.socket):
                    self._fail(error)
                    if self._failure in (error, None) or not isinstance(error, CordonError):
                        raise
                    raise self._failure from None
            time.sleep(_RETRY_INTERVAL)
            waited += _RETRY_INTERVAL

    def _attempt(self) -> Iterator[Output | None]:
        started: queue.SimpleQueue[command_pb2.CommandInfo | None] = queue.SimpleQueue()
        with self._lock:
            if self._failure:
                raise self._failure
            call = self._call = self._api.stub.Exec(self._requests(ExecRequest(start=self._start), started))
        self._api.commands[call] = self
        call.add_done_callback(self._api.commands.pop)
        # Or gRPC's thread would wait for ever on a command that never starts.
        call.add_done_callback(lambda _: started.put(None))
        with closing(self._api.responses(call, ExecResponse)) as responses:
            for response in responses:
                match response.WhichOneof("response"):
                    case "started":
                        self._start.command_id = response.started.id
                        started.put(response.started)
                        subject = f"request {self._start.request_id}"
                        self._replace_lifeline(self._api.lifelines.open(self._start.sandbox, subject))
                        yield None
                    case "stdout":
                        self._start.stdout_offset = _end_of(response.stdout)
                        yield Output("stdout", response.stdout.data)
                    case "stderr":
                        self._start.stderr_offset = _end_of(response.stderr)
                        yield Output("stderr", response.stderr.data)
                    case "result":
                        # Leaving cancels the call, which tells the supervisor that the result has arrived.
                        self._result = response.result
                        return
        raise CordonError("INTERNAL", "the supervisor did not say how the command ended")

    def _requests(
        self, start: ExecRequest, started: queue.SimpleQueue[command_pb2.CommandInfo | None]
    ) -> Iterator[ExecRequest]:
        yield start
        info = started.get()
        if info is None or info.stdin_ended:
            return
        try:
            for data in self._input.since(info.stdin_offset):
                yield ExecRequest(input=command_pb2.Input(stdin=data))
        except Exception as error:
            # The command must not take this for the end of its input.
            self._fail(error)
        else:
            yield ExecRequest(input=command_pb2.Input(stdin_end=command_pb2.StdinEnd()))


def _trim_partial_character(data: bytearray) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    unfinished, _ = decoder.getstate()
    del data[len(data) - len(unfinished) :]


def _end_of(output: command_pb2.Output) -> int:
    if output.dropped:
        raise CordonError("OUTPUT_LOST", f"{output.dropped} bytes of output were lost")
    return output.offset + len(output.data)
