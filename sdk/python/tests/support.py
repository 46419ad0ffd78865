import time
from collections.abc import Callable

import pytest

from cordon import Command, CordonError, Sandbox


def call_api(sandbox: Sandbox) -> str:
    return sandbox.exec('curl -sS -H "Authorization: Bearer $API_TOKEN" https://api.example/').stdout


def eventually(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def failure(call: Callable[[], object]) -> CordonError:
    with pytest.raises(CordonError) as caught:
        call()
    return caught.value


def read_until(command: Command, text: str) -> str:
    """Returns the output up to the piece that completes text."""
    seen = ""
    for _, data in command:
        seen += data.decode()
        if text in seen:
            return seen
    raise AssertionError(f"no {text!r} in {seen!r}")
