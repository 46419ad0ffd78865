"""Profiles and the user's git credentials are supctl's. Messages go to it and come back through pipes."""

import base64
import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import Message

from cordon._errors import CordonError
from cordon.v1.sandbox_pb2 import Spec


@dataclass(frozen=True)
class Supctl:
    socket: str
    program: str
    """The program that the user named, or ""."""

    def call(self, args: Sequence[str], request: Message, spec: Spec) -> tuple[bytes, list[str]]:
        """Runs `supctl sdk` for a sandbox with that spec, and returns the message and the notices of its reply."""
        program = self.program or _find(spec)
        argv = [program, "sdk", *args, f"--socket={self.socket}"]
        try:
            done = subprocess.run(argv, input=request.SerializeToString(), capture_output=True, check=False)
        except OSError as error:
            raise CordonError("SUPCTL_FAILED", f"cannot run {program}: {error.strerror}") from error
        if done.returncode != 0:
            said = done.stderr.decode(errors="replace").strip()
            raise CordonError("SUPCTL_FAILED", f"{program} failed, and may be older than this client: {said}")
        reply = json.loads(done.stdout)
        notices = reply.get("notices", [])
        if failure := reply.get("error"):
            raise CordonError(failure["reason"], "; ".join([failure["message"], *notices]), failure["field"])
        return base64.b64decode(reply.get("message", "")), notices


def _find(spec: Spec) -> str:
    """Finds supctl on the PATH. A project's environment may be there, so what the sandbox can write is skipped."""
    sources = [spec.workspace.source, spec.layout.outputs.source, spec.layout.scratch.source]
    sources += [mount.source for mount in spec.mounts if mount.writable]
    untrusted = [name for source in sources if source for name in (source, os.path.realpath(source))]
    for directory in filter(os.path.isabs, os.get_exec_path()):
        program = os.path.join(directory, "supctl")
        names = (program, os.path.realpath(directory), os.path.realpath(program))
        trusted = not any(Path(name).is_relative_to(other) for name in names for other in untrusted)
        if trusted and os.path.isfile(program) and os.access(program, os.X_OK):
            return program
    raise CordonError(
        "SUPCTL_FAILED",
        "profiles and git credentials need supctl, which is not on the PATH outside the sandbox's writable "
        "directories; install it, or name it in the client's argument supctl",
    )
