"""Contexts: each is one Jupyter kernel, which runs one piece of code at a time."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Protocol

from .kernel import PYTHON, Kernel, KernelDied, Refusal
from .outputs import Output, error_output, to_output

# How long code has to end after an interrupt, before its kernel is replaced.
INTERRUPT_SECONDS = 5


class Client(Protocol):
    """Whoever waits for a run."""

    def send(self, output: Output) -> None: ...

    def has_left(self) -> bool: ...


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
