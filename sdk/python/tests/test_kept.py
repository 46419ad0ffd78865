"""Kept sandboxes, snapshots and forks. These run in the test world: see test/sdk/fixtures_test.go."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import call_api, failure

from cordon import Client, EventType, MetadataChange, NetworkMode, SandboxState, secret_from_env

API_TOKEN = os.environ["API_TOKEN"]
KEPT = {"keep": True, "disk_bytes": "16MiB", "labels": {"test": "kept"}}


@pytest.fixture(autouse=True)
def tear_down_kept(client: Client) -> Iterator[None]:
    yield
    for record in client.list({"test": "kept"}):
        client.sandbox(record.id).teardown()


def test_leaving_a_block_stops_a_kept_sandbox_and_only_teardown_deletes_it(client: Client) -> None:
    with client.launch({**KEPT, "name": "dev"}) as first:
        first.write_file("f", "kept")
        assert "No space left" in first.exec("head -c 32M /dev/zero >big; rm big").stderr
    assert first.get().state == SandboxState.SANDBOX_STATE_STOPPED
    assert failure(lambda: first.exec("true")).reason == "SANDBOX_NOT_RUNNING"
    # This handle has not seen the spec.
    with client.sandbox("dev") as second:
        assert second.start().state == SandboxState.SANDBOX_STATE_RUNNING
    assert first.get().state == SandboxState.SANDBOX_STATE_STOPPED
    with first:
        first.start()
        assert first.stop().sandbox.state == SandboxState.SANDBOX_STATE_STOPPED
        first.start()
        assert first.read_file("f") == b"kept"
        first.teardown()
    turns = (EventType.EVENT_TYPE_STOPPED, EventType.EVENT_TYPE_STARTED)
    assert tuple(event.type for event in first.events() if event.type in turns) == turns * 3
    assert first.get().state == SandboxState.SANDBOX_STATE_ENDED

    with client.launch({"disk_bytes": "16MiB"}) as plain:
        assert failure(plain.stop).reason == "INVALID_ARGUMENT"
    assert plain.get().state == SandboxState.SANDBOX_STATE_ENDED


def test_a_start_reads_a_secret_again_from_its_variable(client: Client, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OUTSIDE", API_TOKEN)
    secret = secret_from_env("OUTSIDE", name="api", variable="API_TOKEN", hosts=["api.example"])
    sandbox = client.launch({**KEPT, "secrets": [secret]})
    monkeypatch.delenv("OUTSIDE")
    assert call_api(sandbox.fork()[0]) == "real token\n"
    sandbox.stop()
    assert "OUTSIDE is not set" in failure(sandbox.start).message
    monkeypatch.setenv("OUTSIDE", API_TOKEN.replace("real", "next"))
    assert call_api(sandbox.fork()[0]) == "next token\n"
    for _ in range(2):
        client.sandbox(sandbox.id).start()
        assert call_api(sandbox) == "next token\n"
        sandbox.stop()
    sandbox.start(secrets={"api": API_TOKEN.replace("real", "given")})
    assert call_api(sandbox) == "given token\n"

    profiled = client.launch(KEPT, profiles=["tracker"])
    profiled.stop()
    profiled.start()
    assert call_api(profiled) == "real token\n"


def test_a_spec_cannot_make_a_start_read_a_variable(client: Client) -> None:
    secret = {"name": "api", "variable": "API_TOKEN", "hosts": ["api.example"]}
    naming = {**KEPT, "secrets": [{**secret, "secret": {"value": "made-up-token", "value_from": "API_TOKEN"}}]}
    assert failure(lambda: client.launch(naming)).field == "spec.secrets[0].secret.value_from"
    sandbox = client.launch({**KEPT, "secrets": [{**secret, "secret": {"value": "made-up-token"}}]})
    sandbox.stop()
    assert "give it again" in failure(sandbox.start).message


def test_a_start_lends_git_credentials_again(client: Client, tmp_path: Path) -> None:
    subprocess.check_call(["git", "clone", "-q", os.environ["GIT_URL"], tmp_path])
    spec = {**KEPT, "workspace": {"source": tmp_path}, "network": {"allow": [os.environ["GIT_HOST"]]}}
    sandbox = client.launch(spec, git_credentials=True)
    for lends, fetches in ((False, False), (None, True)):
        sandbox.stop()
        sandbox.start(git_credentials=lends)
        assert (sandbox.exec("GIT_TERMINAL_PROMPT=0 git ls-remote").exit_code == 0) == fetches


def test_forks_start_alike_and_then_differ(client: Client) -> None:
    with client.launch({"disk_bytes": "16MiB"}) as parent:
        parent.write_file("f", "parent")
        with pytest.raises(ValueError, match="at least 1"):
            parent.fork(0)
        first, second = parent.fork(2)
    with first, second:
        first.exec("printf +first >>f")
        assert (first.read_file("f"), second.read_file("f")) == (b"parent+first", b"parent")


def test_a_snapshot_is_saved_listed_pushed_removed_and_pulled(client: Client) -> None:
    with client.launch({"disk_bytes": "16MiB"}) as sandbox:
        sandbox.write_file("f", "saved")
        assert client.snapshots() == ()
        assert (sandbox.save_snapshot("ready"),) == client.snapshots()
    pushed = client.push_snapshot("ready", os.environ["REGISTRY"] + "/ready:v1")
    client.remove_snapshot("ready")
    assert failure(lambda: client.launch({"from_snapshot": "ready"})).reason == "SNAPSHOT_NOT_FOUND"
    assert client.pull_snapshot(pushed, "back").name == "back"
    with client.launch({"from_snapshot": "back"}) as sandbox:
        assert sandbox.read_file("f") == b"saved"
    client.remove_snapshot("back")


def test_labels_annotations_lifetimes_and_whole_policies_change(client: Client) -> None:
    sandbox = client.launch({**KEPT, "annotations": {"a": "1", "b": "2"}, "network": {"mode": "public"}})
    lifetime = {"end_time": "2100-01-01T01:00:00+01:00", "end_action": "pause"}
    spec = sandbox.update(annotations={"a": "3"}, remove_annotations=["b"], lifetime=lifetime).spec
    assert (dict(spec.annotations), spec.lifetime.end_time.seconds) == ({"a": "3"}, 4102444800)
    assert sandbox.update_policy(replace=True, mode="allowlist").policy.mode == NetworkMode.NETWORK_MODE_ALLOWLIST

    sandbox.pause()
    sandbox.update(lifetime={"end_time": "0s"})
    assert failure(sandbox.resume).reason == "SANDBOX_NOT_RUNNING"
    (fork,) = sandbox.fork(lifetime={"end_time": "1h"}, metadata=MetadataChange(annotations={"a": "4"}))
    assert dict(fork.get().spec.annotations) == {"a": "4"}
    sandbox.stop()
    assert sandbox.start(lifetime={}).state == SandboxState.SANDBOX_STATE_RUNNING

    labels = {"team": "a"}
    sandbox.save_snapshot("noted", annotations={"a": "5"})
    assert not client.snapshots(labels)
    client.update_snapshot("noted", MetadataChange(labels=labels))
    assert dict(client.snapshots(labels)[0].annotations) == {"a": "5"}
    client.create_volume("noted", "8MiB", labels=labels)
    assert client.volumes(labels)[0].size_bytes == 8 << 20
    client.remove_snapshot("noted")
    client.remove_volume("noted")
