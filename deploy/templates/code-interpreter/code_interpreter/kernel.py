"""One process of a Jupyter kernel, reached through Unix sockets.

jupyter_client's own manager and client are tied to one event loop, and here each request has a thread.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.session import Session

PYTHON = "python"
PYTHON_ARGUMENTS = ["--ext=code_interpreter.extension", "--HistoryManager.enabled=False"]
START_SECONDS = 60
POLL_MILLISECONDS = 100

Message = dict[str, Any]


class Refusal(Exception):
    """A request that cannot be served, and its HTTP status."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class KernelDied(Exception):
    """The kernel's process has ended."""


class Kernel:
    def __init__(self, language: str, cwd: str) -> None:
        spec = find_spec(language)
        self._dir = tempfile.mkdtemp(prefix="kernel-")
        self._session = Session(key=secrets.token_hex().encode())
        prefix = f"{self._dir}/socket"
        path, ports = write_connection_file(f"{self._dir}/json", ip=prefix, transport="ipc", key=self._session.key)
        argv = [word.replace("{connection_file}", path) for word in spec["argv"]]
        self._process = subprocess.Popen(
            argv + (PYTHON_ARGUMENTS if language == PYTHON else []),
            cwd=cwd,
            env=os.environ | spec.get("env", {}),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._shell = zmq.Context.instance().socket(zmq.DEALER)
        self._shell.connect(f"ipc://{prefix}-{ports['shell_port']}")
        self._outputs = zmq.Context.instance().socket(zmq.SUB)
        # With a limit, the kernel would drop output while a client is slow.
        self._outputs.setsockopt(zmq.RCVHWM, 0)
        self._outputs.setsockopt(zmq.SUBSCRIBE, b"")
        self._outputs.connect(f"ipc://{prefix}-{ports['iopub_port']}")
        # What is published before this side has subscribed is lost, so ask until something arrives.
        deadline = time.monotonic() + START_SECONDS
        while not self.has_ended() and time.monotonic() < deadline:
            self._session.send(self._shell, "kernel_info_request", {})
            if (message := self._receive()) and message["parent_header"]:
                return
        self.close()
        raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"the kernel for {language} did not start")

    def _receive(self) -> Message | None:
        if not self._outputs.poll(POLL_MILLISECONDS):
            return None
        message: Message | None = self._session.recv(self._outputs)[1]
        return message

    def execute(self, code: str, *, silent: bool = False) -> Iterator[Message | None]:
        """Yields the code's messages until it has ended, and None whenever none came for a moment."""
        # Replies repeat what was published, and would pile up.
        while self._shell.poll(0):
            self._shell.recv_multipart()
        options = {"silent": silent, "store_history": not silent, "allow_stdin": False, "stop_on_error": False}
        request = self._session.send(self._shell, "execute_request", {"code": code, "user_expressions": {}} | options)
        while True:
            message = self._receive()
            if not message and self.has_ended():
                raise KernelDied
            if not message or message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                yield None
            elif message["content"].get("execution_state") == "idle":
                return
            else:
                yield message

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        """Ends the process. Unlike the other methods, any thread may call it at any time."""
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: int) -> None:
        """Signals the kernel, and the programs that it has started."""
        if not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def close(self) -> None:
        self.kill()
        self._shell.close(linger=0)
        self._outputs.close(linger=0)
        shutil.rmtree(self._dir, ignore_errors=True)


def find_spec(language: str) -> dict[str, Any]:
    installed: dict[str, dict[str, Any]] = {
        found["spec"]["language"].lower(): found["spec"]
        for _, found in sorted(KernelSpecManager().get_all_specs().items())
    }
    if language not in installed:
        have = ", ".join(sorted(installed))
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the language {language!r} has no Jupyter kernel here; there is: {have}")
    return installed[language]
