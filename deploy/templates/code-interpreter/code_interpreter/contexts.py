"""Contexts: each is one Jupyter kernel, which runs one piece of code at a time."""

import contextlib
import os
import queue
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Protocol

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from .outputs import Output, error_output, to_output

PYTHON = "python"
START_SECONDS = 60
# How long code has to end after an interrupt, before its kernel is replaced.
INTERRUPT_SECONDS = 5
POLL_SECONDS = 0.1


class Refusal(Exception):
    """A request that cannot be served, and its HTTP status."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client(Protocol):
    """Whoever waits for a run."""

    def send(self, output: Output) -> None: ...

    def has_left(self) -> bool: ...


class KernelDied(Exception):
    """The kernel's process has ended."""


class Kernel:
    """One process of a Jupyter kernel, reached through Unix sockets."""

    def __init__(self, language: str, cwd: str) -> None:
        name = kernel_name(language)
        self._sockets = tempfile.mkdtemp(prefix="kernel-")
        self._manager = KernelManager(kernel_name=name, transport="ipc", ip=f"{self._sockets}/socket")
        arguments = ["--ext=code_interpreter.extension", "--HistoryManager.enabled=False"] if language == PYTHON else []
        self._manager.start_kernel(cwd=cwd, extra_arguments=arguments)
        self._process = self._manager.provisioner.process
        self._client = self._manager.blocking_client()
        self._client.start_channels(stdin=False, hb=False, control=False)
        # Output that is published before this side has subscribed is lost, so ask until some arrives.
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            self._client.kernel_info()
            with contextlib.suppress(queue.Empty):
                self._client.get_iopub_msg(timeout=POLL_SECONDS)
                return
        self.close()
        raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"the kernel for {language} did not start")

    def execute(self, code: str, *, silent: bool = False) -> Iterator[dict[str, Any] | None]:
        """Yields the code's messages until it has ended, and None whenever none came for a moment."""
        request = self._client.execute(code, silent=silent, allow_stdin=False, stop_on_error=False)
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=POLL_SECONDS)
            except queue.Empty:
                if self.has_ended():
                    raise KernelDied from None
                yield None
                continue
            if message["parent_header"].get("msg_id") != request:
                yield None
            elif message["content"].get("execution_state") == "idle":
                break
            else:
                yield message
        # The replies repeat what was published, and would pile up.
        while self._client.shell_channel.msg_ready():
            self._client.get_shell_msg()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def interrupt(self) -> None:
        self._manager.interrupt_kernel()

    def kill(self) -> None:
        """Ends the process. Unlike the other methods, any thread may call it at any time."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
        shutil.rmtree(self._sockets, ignore_errors=True)


def kernel_name(language: str) -> str:
    installed = {
        str(found["spec"]["language"]).lower(): str(name)
        for name, found in sorted(KernelSpecManager().get_all_specs().items())
    }
    if language not in installed:
        have = ", ".join(sorted(installed))
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the language {language!r} has no Jupyter kernel here; there is: {have}")
    return installed[language]


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        # The lock is held while the kernel is used or replaced.
        self._lock = threading.Lock()
        self._removed = False
        self._kernel = Kernel(language, cwd)

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def check_variables(self, variables: dict[str, Any]) -> None:
        if variables and self.language != PYTHON:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"env_vars is not supported for {self.language}")
        for name, value in variables.items():
            if not name or "=" in name or not isinstance(value, str) or "\0" in name + value:
                raise Refusal(HTTPStatus.BAD_REQUEST, f"env_vars: {name!r} is not a name with a text for its value")

    def run(self, code: str, variables: dict[str, str], client: Client) -> None:
        """Sends the client what the code puts out. If the client leaves, the code is interrupted."""
        with self._lock:
            if self._removed:
                client.send(error_output("ContextRemoved", "the context was removed before the code could run"))
                return
            try:
                if self._kernel.has_ended():
                    raise KernelDied
                with self._environment(variables):
                    self._execute(code, client)
            except KernelDied:
                if not self._removed:
                    self._replace_kernel()
                client.send(error_output("KernelDied", "the kernel ended or was restarted, and its state is lost"))

    def _execute(self, code: str, client: Client) -> None:
        if client.has_left():
            return
        deadline = None
        for message in self._kernel.execute(code):
            if deadline is not None:
                if time.monotonic() > deadline:
                    raise KernelDied
            elif client.has_left():
                self._kernel.interrupt()
                deadline = time.monotonic() + INTERRUPT_SECONDS
            elif message and (output := to_output(message)):
                client.send(output)

    @contextlib.contextmanager
    def _environment(self, variables: dict[str, str]) -> Iterator[None]:
        """Sets variables in the kernel for one run."""
        if not variables:
            yield
            return
        extension = "__import__('code_interpreter.extension').extension"
        list(self._kernel.execute(f"{extension}.set_variables({variables!r})", silent=True))
        yield
        list(self._kernel.execute(f"{extension}.restore_variables()", silent=True))

    def _replace_kernel(self) -> None:
        self._kernel.kill()
        ended, self._kernel = self._kernel, Kernel(self.language, self.cwd if os.path.isdir(self.cwd) else "/")
        ended.close()

    def restart(self) -> None:
        # Code that is running holds the lock until its kernel ends.
        self._kernel.kill()
        with self._lock:
            if self._kernel.has_ended() and not self._removed:
                self._replace_kernel()

    def close(self) -> None:
        self._removed = True
        self._kernel.kill()
        with self._lock:
            self._kernel.close()


class Contexts:
    """All the contexts. Each language has a default one, which is made when it is first needed."""

    def __init__(self, cwd: str) -> None:
        self._cwd = cwd
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._defaults_lock = threading.Lock()

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if context := self._by_id.get(context_id):
            return context
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {context_id}")

    def create(self, language: str | None, cwd: str | None) -> Context:
        cwd = os.path.join(self._cwd, cwd) if cwd else self._cwd
        if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"cwd: {cwd} is not a directory that can be entered")
        context = Context((language or PYTHON).lower(), cwd)
        self._by_id[context.id] = context
        return context

    def default(self, language: str | None) -> Context:
        language = (language or PYTHON).lower()
        with self._defaults_lock:
            if language not in self._defaults or self._defaults[language].id not in self._by_id:
                self._defaults[language] = self.create(language, None)
            return self._defaults[language]

    def remove(self, context_id: str) -> None:
        if context := self._by_id.pop(self.get(context_id).id, None):
            context.close()
