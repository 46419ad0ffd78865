"""A command on an Exec or an Attach stream."""

import codecs
import os
import queue
import socket
import threading
import time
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
from cordon.v1.supervisor_pb2 import (
    AttachRequest,
    AttachStart,
    ExecRequest,
    ExecResponse,
    ExecStart,
    SignalCommandRequest,
)

MAX_OUTPUT_BYTES = 16 << 20
_RETRY_INTERVAL = 0.05


class Output(NamedTuple):
    """A piece of a command's output. It can end within a UTF-8 character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class Offsets(NamedTuple):
    """How many bytes of each stream come before some point."""

    stdout: int
    stderr: int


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
    """Some output was beyond max_output_bytes, or was no longer kept. The cut is never inside a UTF-8 character."""

    @property
    def stdout(self) -> str:
        """Decoded as UTF-8."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Decoded as UTF-8."""
        return self.stderr_bytes.decode(errors="replace")


class Command:
    """A running command, from Sandbox.spawn, or an attachment to a detached one.

    Iterate for its output; until that is read, it is held back. Leaving a `with` block aborts it. One thread may
    read while others call the other methods.
    """

    def __init__(self, api: Connection, start: ExecStart | AttachStart, stdin: Data | None) -> None:
        self._api, self._start = api, start
        # What write has been given, and then None. It is the source of the input, unless there is a stdin.
        self._written: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writable = stdin is None
        self._input = Input(iter(self._written.get, None) if stdin is None else stdin)
        # How much input the command has had from others.
        self._input_base = 0
        # The command's record when this handle first reached it.
        self._info: command_pb2.CommandInfo | None = None
        # A terminal's latest size, and the messages that wait to be sent to it on the current call.
        self._resize: command_pb2.Input | None = None
        self._outbox: queue.SimpleQueue[command_pb2.Input | None] = queue.SimpleQueue()
        self._dropped = 0
        self._result: command_pb2.Result | None = None
        self._lock = threading.Lock()
        self._call: grpc.Call | None = None
        self._lifeline: socket.socket | None = None
        self._failure: BaseException | None = None
        self._output = self._follow()
        next(self._output, None)

    @property
    def offsets(self) -> Offsets:
        """How far each stream has been read."""
        return Offsets(self._start.stdout_offset, self._start.stderr_offset)

    @property
    def dropped_bytes(self) -> int:
        """How many bytes of a detached command's output were skipped, since they were no longer kept."""
        return self._dropped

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
            truncated=bool(cut or self._dropped),
        )

    def write(self, data: str | bytes) -> None:
        """Queues input, such as keys for a terminal. It is dropped once the command has ended."""
        if not self._writable:
            raise ValueError(
                "the command's input is not open; start it with open_stdin or on a terminal, with no stdin"
            )
        piece = data.encode() if isinstance(data, str) else bytes(memoryview(data))
        if self._result is None and not self._failure:
            self._written.put(piece)

    def end_input(self) -> None:
        """Ends the input, after what has been written. On a terminal, it types the end-of-file character."""
        self._writable = False
        self._written.put(None)

    def resize(self, columns: int, rows: int) -> None:
        """Changes the size of the command's terminal, ahead of any input that is written later."""
        if self._info and not self._info.terminal:
            raise ValueError("the command has no terminal")
        # The supervisor would refuse it by ending the call, which kills the command.
        if not (0 <= columns <= 65535 and 0 <= rows <= 65535):
            raise ValueError(f"want at most 65535 columns and rows, not {columns} by {rows}")
        with self._lock:
            self._resize = command_pb2.Input(resize=command_pb2.TerminalSize(columns=columns, rows=rows))
            self._outbox.put(self._resize)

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
        """Kills the command and its descendants, unless it has ended. Reading then fails with ABORTED.

        A detached command is left running.
        """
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
        self._release()

    def _release(self) -> None:
        """Ends the lifeline and the thread that waits for input. The call has ended by now."""
        self._replace_lifeline(None)
        self._written.put(None)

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
                self._release()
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
        started: queue.SimpleQueue[Iterator[command_pb2.Input] | None] = queue.SimpleQueue()
        outbox: queue.SimpleQueue[command_pb2.Input | None] = queue.SimpleQueue()
        with self._lock:
            if self._failure:
                raise self._failure
            call = self._call = self._open(started)
            self._outbox = outbox
            if self._resize:
                outbox.put(self._resize)
        self._api.commands[call] = self
        call.add_done_callback(self._api.commands.pop)
        # Or gRPC's thread would wait for ever, on a command that never starts or for a terminal's next message.
        call.add_done_callback(lambda _: started.put(None))
        call.add_done_callback(lambda _: outbox.put(None))
        # An AttachResponse has the same fields.
        with closing(self._api.responses(call, ExecResponse)) as responses:
            for response in responses:
                match response.WhichOneof("response"):
                    case "started":
                        stdin = self._note_start(response.started)
                        started.put(_merged(stdin, outbox) if response.started.terminal else stdin)
                        yield None
                    case "stdout":
                        self._start.stdout_offset, data = self._take(response.stdout)
                        yield Output("stdout", data) if data else None
                    case "stderr":
                        self._start.stderr_offset, data = self._take(response.stderr)
                        yield Output("stderr", data) if data else None
                    case "result":
                        # Leaving cancels the call, which tells the supervisor that the result has arrived.
                        self._result = response.result
                        return
        raise CordonError("INTERNAL", "the supervisor did not say how the command ended")

    def _open(self, started: queue.SimpleQueue[Iterator[command_pb2.Input] | None]) -> grpc.Call:
        """Makes the call. After its start, it sends the inputs that arrive on started."""
        first: ExecRequest | AttachRequest
        if isinstance(self._start, ExecStart):
            method, first = self._api.stub.Exec, ExecRequest(start=self._start)
        else:
            self._start.resumed = self._info is not None
            method, first = self._api.stub.Attach, AttachRequest(start=self._start)

        def requests() -> Iterator[ExecRequest | AttachRequest]:
            yield first
            for message in started.get() or ():
                yield type(first)(input=message)

        return method(requests())

    def _note_start(self, info: command_pb2.CommandInfo) -> Iterator[command_pb2.Input]:
        """Records a start or a resumption, and returns the input that the command has not had."""
        self._info = self._info or info
        self._start.command_id = info.id
        subject = f"request {self._start.request_id}" if isinstance(self._start, ExecStart) else f"command {info.id}"
        self._replace_lifeline(self._api.lifelines.open(self._start.sandbox, subject))
        # A terminal takes more keys after an end of file that an earlier attachment has typed.
        if info.stdin_ended and not (info.terminal and self._info.stdin_ended):
            self._writable = False
            return iter(())
        # Whatever the command has had beyond this handle's input is another attachment's.
        self._input_base = max(self._input_base, info.stdin_offset - self._input.length)
        return self._stdin(info.stdin_offset - self._input_base)

    def _stdin(self, offset: int) -> Iterator[command_pb2.Input]:
        try:
            for data in self._input.since(offset):
                yield command_pb2.Input(stdin=data)
        except Exception as error:
            # The command must not take this for the end of its input.
            self._fail(error)
        else:
            yield command_pb2.Input(stdin_end=command_pb2.StdinEnd())

    def _take(self, output: command_pb2.Output) -> tuple[int, bytes]:
        """Returns the offset of a piece's end, and its data."""
        skipped = 0
        if output.dropped:
            if isinstance(self._start, ExecStart):
                raise CordonError("OUTPUT_LOST", f"{output.dropped} bytes of output were lost")
            # A UTF-8 character that has lost its start is dropped whole.
            while skipped < min(3, len(output.data)) and output.data[skipped] & 0xC0 == 0x80:
                skipped += 1
            self._dropped += output.dropped + skipped
        return output.offset + len(output.data), output.data[skipped:]


def _merged(
    stdin: Iterator[command_pb2.Input], outbox: queue.SimpleQueue[command_pb2.Input | None]
) -> Iterator[command_pb2.Input]:
    """Yields stdin's messages and the resizes in outbox, up to a None there. A thread waits for stdin meanwhile."""
    taken = threading.Semaphore(0)
    over = threading.Event()

    def feed() -> None:
        for message in stdin:
            outbox.put(message)
            taken.acquire()
            if over.is_set():
                return

    threading.Thread(target=feed, name="cordon-terminal", daemon=True).start()
    try:
        for message in iter(outbox.get, None):
            yield message
            if not message.HasField("resize"):
                taken.release()
    finally:
        over.set()
        taken.release()


def _trim_partial_character(data: bytearray) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(data[-3:])
    unfinished, _ = decoder.getstate()
    del data[len(data) - len(unfinished) :]
