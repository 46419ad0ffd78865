from collections.abc import Iterator

import pytest

from cordon import Client, Sandbox


@pytest.fixture
def client() -> Iterator[Client]:
    with Client() as client:
        yield client


@pytest.fixture
def sandbox(client: Client) -> Iterator[Sandbox]:
    with client.launch({"network": {"allow": ["a.test"]}}) as sandbox:
        yield sandbox
