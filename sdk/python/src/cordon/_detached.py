"""A command that outlives its client."""

from signal import SIGTERM

from cordon._command import MAX_OUTPUT_BYTES, Command, ExecResult, Offsets
from cordon._connection import Connection
from cordon._input import Data
from cordon.v1.supervisor_pb2 import AttachStart, SignalCommandRequest


class DetachedCommand:
    """A handle on a detached command, from Sandbox.spawn_detached or Sandbox.command."""

    def __init__(self, api: Connection, sandbox: str, command_id: str) -> None:
        self._api, self._sandbox = api, sandbox
        self.id = command_id
        """Its id in the sandbox."""

    def attach(self, *, stdin: Data | None = None, offsets: Offsets | None = None) -> Command:
        """Joins the command, running or ended. Leaving the result's `with` block detaches.

        The last 1 MiB of each stream is replayed, or what follows an earlier attachment's offsets. The end of stdin
        is the end of the command's input. Without stdin, use Command.write.
        """
        start = AttachStart(sandbox=self._sandbox, command_id=self.id, resumable=True)
        start.stdout_offset, start.stderr_offset = offsets or (0, 0)
        return Command(self._api, start, stdin)

    def wait(self, *, max_output_bytes: int = MAX_OUTPUT_BYTES) -> ExecResult:
        """Waits for the end, and returns the output that was kept. A KeyboardInterrupt leaves the command running."""
        with self.attach() as attachment:
            return attachment.wait(max_output_bytes=max_output_bytes)

    def kill(self, signal: int = SIGTERM) -> None:
        """Signals the command's process group; SIGKILL reaches all of its descendants. An ended one is left alone."""
        with self._api.errors():
            self._api.stub.SignalCommand(SignalCommandRequest(sandbox=self._sandbox, command_id=self.id, signal=signal))
