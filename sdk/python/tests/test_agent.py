"""What a program needs to run an agent. These run in the test world: see test/sdk/fixtures_test.go."""

import json
import os
import shutil
import socket
import subprocess
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from support import call_api, eventually, failure, read_until

from cordon import ChangeKind, Client, CordonError, GitMode, NetworkMode, Sandbox, Spec, Workspace, secret_from_env
from cordon.v1.route_pb2 import SecretForm

API_TOKEN, GIT_HOST = os.environ["API_TOKEN"], os.environ["GIT_HOST"]


def host(cwd: Path, script: str) -> str:
    return subprocess.check_output(script, shell=True, cwd=cwd, text=True)


@pytest.fixture
def clone(tmp_path: Path) -> Path:
    host(tmp_path, "git clone -q $GIT_URL .")
    return tmp_path


def test_enums_are_taken_by_name_in_dicts_and_in_messages(client: Client, clone: Path) -> None:
    given = {
        "workspace": Workspace(source=str(clone), git="private"),
        "network": {"mode": "NETWORK_MODE_ALLOWLIST", "ask": True, "ask_timeout": 1.5},
        "filesystem": "scoped",
        "lifetime": {"max_age": timedelta(hours=1)},
        "tmpfs": [{"target": "/cache", "size_bytes": "1MiB"}],
        "layout": {"skills": {"one": {"target": Path("/skill")}}},
        "secrets": [{"hosts": ["api.example"], "form": "bearer", "secret": {"value": API_TOKEN}}],
    }
    with client.launch(given) as sandbox:
        spec = sandbox.get().spec
        assert sandbox.exec("sleep 600", timeout="50ms").exit_code == 124
    assert (spec.workspace.git, spec.network.mode) == (GitMode.GIT_MODE_PRIVATE, NetworkMode.NETWORK_MODE_ALLOWLIST)
    assert (spec.tmpfs[0].size_bytes, spec.secrets[0].form) == (1 << 20, SecretForm.SECRET_FORM_BEARER)
    assert (spec.network.ask_timeout.ToMilliseconds(), spec.lifetime.max_age.seconds) == (1500, 3600)
    assert spec.layout.skills["one"].target == "/skill"
    with pytest.raises(ValueError, match=r"spec\.workspace\.git: want one of readonly, hidden, shared, private, sync"):
        Spec(workspace={"git": "privat"})
    with pytest.raises(ValueError, match="only one of"):
        client.launch({"secrets": [{"secret": {"value": "a", "file": "/b"}}]})
    with pytest.raises(TypeError, match="want a list"):
        client.launch({"hide": ".env"})


def test_sizes_and_durations_are_read_as_supctl_reads_them() -> None:
    def read(size: str = "1", age: str = "1s") -> tuple[str, str]:
        spec = Spec(network={"max_send_bytes": size}, lifetime={"max_age": age})
        return str(spec.network.max_send_bytes), str(spec.lifetime.max_age.ToNanoseconds())

    notation = json.loads(os.environ["NOTATION"])
    for index, (argument, kind) in enumerate([("size", "sizes"), ("age", "nanos")]):
        for text, want in notation[kind].items():
            if want:
                assert read(**{argument: text})[index] == want, text
            else:
                with pytest.raises(ValueError, match=r"max_send_bytes|max_age"):
                    read(**{argument: text})


def test_a_secret_works_at_its_host_and_stays_outside_and_can_be_added_and_rotated(
    client: Client, sandbox: Sandbox, tmp_path: Path
) -> None:
    secret = secret_from_env("API_TOKEN", hosts=["api.example"])
    with client.launch({"secrets": [secret]}) as first:
        assert call_api(first) == "real token\n"
        assert API_TOKEN not in first.exec("env").stdout
        assert first.rotate_secret("API_TOKEN", value=API_TOKEN.replace("real", "next")) == ()
        assert call_api(first) == "next token\n"
        (tmp_path / "token").write_text(API_TOKEN.replace("real", "filed"))
        first.rotate_secret("API_TOKEN", file=tmp_path / "token")
        assert call_api(first) == "filed token\n"

    assert call_api(sandbox) == ""
    sandbox.update_policy(secrets=[secret])
    assert call_api(sandbox) == "real token\n"

    assert "UNSET is not set" in failure(lambda: secret_from_env("UNSET")).message
    assert API_TOKEN not in failure(lambda: secret_from_env(API_TOKEN)).message
    named = [{"hosts": ["api.example"], "secret": {"env": "API_TOKEN"}}]
    assert "secret_from_env" in failure(lambda: client.launch({"secrets": named})).message
    assert "secret_from_env" in failure(lambda: sandbox.update_policy(secrets=named)).message


def test_a_profile_comes_from_supctl_and_the_spec_wins_over_it(client: Client) -> None:
    with client.launch({"env": {"ALSO": "spec"}}, profiles=["tracker"]) as sandbox:
        assert call_api(sandbox) == "real token\n"
        assert sandbox.exec("echo $FROM $ALSO; cat ~/.tracker").stdout == "profile spec\nconfigured"
    with client.launch({"network": {"mode": "none"}}, profiles=["tracker"]) as offline:
        assert "the secret api is left out" in offline.notices[0]
    error = failure(lambda: client.launch(profiles=["trackr"]))
    assert (error.field, "trackr" in error.message) == ("profiles", True)
    with pytest.raises(ValueError, match="profiles="):
        client.launch({"profiles": ["tracker"]})


def test_supctl_gets_no_secret_as_an_argument_and_is_not_taken_from_the_workspace(
    client: Client, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    planted, ran = tmp_path / "supctl", tmp_path / "ran"
    planted.write_text(f'#!/bin/sh\necho "$@" >{ran}; exec {shutil.which("supctl")} "$@"')
    planted.chmod(0o755)
    spec = {"workspace": {"source": tmp_path}, "secrets": [{"name": "api", "secret": {"value": API_TOKEN}}]}
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    client.launch(spec, profiles=["tracker"]).teardown()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not on the PATH" in failure(lambda: client.launch(spec, profiles=["tracker"])).message
    client.launch().teardown()
    assert not ran.exists()
    with Client(supctl=planted) as named, named.launch(spec, profiles=["tracker"]) as sandbox:
        assert call_api(sandbox) == "real token\n"
    assert API_TOKEN not in ran.read_text()
    for program in ("/missing", "/bin/false"):
        with Client(supctl=program) as broken:
            assert failure(lambda: broken.launch(spec, profiles=["tracker"])).reason == "SUPCTL_FAILED"


def test_a_terminal_has_its_size_takes_keys_and_is_resized(sandbox: Sandbox) -> None:
    assert sandbox.exec("cat; stty size", terminal=True).stdout == "24 80\r\n"
    script = 'trap "echo winch" WINCH; stty size; sleep 600 & wait; read x; echo "$x!"; stty size; exec cat'
    with sandbox.spawn(script, terminal=(100, 30)) as command:
        read_until(command, "30 100\r\n")
        with pytest.raises(ValueError, match="65535"):
            command.resize(1_000_000, 1)
        eventually("the shell to wait", lambda: not sandbox.exec("grep -qx sleep /proc/*/comm").exit_code)
        command.resize(120, 40)
        read_until(command, "winch")
        command.write("é\n")
        read_until(command, "é!\r\n40 120\r\n")
        command.write("echoed\n")
        read_until(command, "echoed\r\nechoed\r\n")
        command.write("\x03")
        assert command.wait().exit_code == 130
        command.write("dropped")
    eventually("its thread to end", lambda: all(thread.name != "cordon-terminal" for thread in threading.enumerate()))


def test_input_can_be_written_to_a_pipe_only_if_that_is_open(sandbox: Sandbox) -> None:
    with sandbox.spawn("rev", open_stdin=True) as command, sandbox.spawn("cat") as closed:
        with pytest.raises(ValueError, match="no terminal"):
            command.resize(1, 1)
        command.write("ab")
        command.write(b"c\n")
        command.end_input()
        for ended in (command, closed):
            with pytest.raises(ValueError, match="not open"):
                ended.write("late")
        assert command.wait().stdout == "cba\n"


def test_a_detached_command_outlives_its_client_and_its_attachments(sandbox: Sandbox) -> None:
    with Client() as other:
        started = other.sandbox(sandbox.id).spawn_detached("echo ready; cat; exit 3", open_stdin=True)
    command = sandbox.command(started.id)
    with command.attach() as first:
        first.write("one\n")
        read_until(first, "ready\none\n")
    assert [(c.id, c.detached, c.HasField("result")) for c in sandbox.commands()] == [(command.id, True, False)]
    with command.attach(offsets=first.offsets, stdin="two\n") as second:
        assert second.wait().stdout == "two\n"
    result = command.wait()
    assert (result.exit_code, result.stdout, result.truncated) == (3, "ready\none\ntwo\n", False)

    sleeper = sandbox.spawn_detached(["sleep", "600"])
    sleeper.kill()
    assert sleeper.wait().exit_code == 143
    assert sandbox.spawn_detached(["no-such-program"]).wait().exit_code == 127
    assert failure(sandbox.command("999").wait).reason == "COMMAND_NOT_FOUND"


def test_a_detached_commands_output_that_is_no_longer_kept_is_counted_in_whole_characters(sandbox: Sandbox) -> None:
    command = sandbox.spawn_detached("yes € | tr -d '\\n' | head -c 3000000")
    eventually("its end", lambda: sandbox.commands()[0].HasField("result"))
    with command.attach() as attachment:
        result = attachment.wait()
    assert (result.truncated, set(result.stdout)) == (True, {"€"})
    assert attachment.dropped_bytes + len(result.stdout_bytes) == 3_000_000


def test_a_port_is_forwarded_in_both_directions_until_the_sandboxs_end(sandbox: Sandbox) -> None:
    errors: list[Exception] = []
    forward = sandbox.forward(3000, on_error=errors.append)
    assert forward.host == "127.0.0.1"

    def exchange(data: bytes) -> bytes:
        with socket.create_connection((forward.host, forward.port)) as connection:
            if data:
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
            return b"".join(iter(lambda: connection.recv(1 << 16), b""))

    with pytest.raises(ConnectionResetError):
        exchange(b"")
    assert [error.reason for error in errors if isinstance(error, CordonError)] == ["PORT_UNREACHABLE"]

    # The server answers only after the end of its input.
    server = """$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3000", Listen => 9); print STDERR "up"; undef $/;
        while ($c = $s->accept) { print STDERR "next"; $all = <$c>; print $c $all; close $c }"""
    with sandbox.spawn(["perl", "-MIO::Socket::INET", "-e", server]) as command:
        read_until(command, "up")
        for data in (os.urandom(6 << 20), b"x"):
            assert exchange(data) == data
        with socket.create_connection((forward.host, forward.port)) as idle:
            read_until(command, "next" * 3)
            sandbox.teardown()
            with pytest.raises(ConnectionResetError):
                idle.recv(1)
    with pytest.raises(ConnectionRefusedError):
        exchange(b"x")
    eventually("its threads to end", lambda: all(thread.name != "cordon-forward" for thread in threading.enumerate()))


def test_changes_are_reviewed_applied_in_part_and_discarded(client: Client, tmp_path: Path) -> None:
    host(tmp_path, "echo old | tee a b")
    with client.launch({"workspace": {"source": tmp_path, "copy_on_write": True}}) as sandbox:
        sandbox.exec("echo new | tee a b; mkdir many; cd many; seq -f %0200g 1500 | xargs touch")
        stale = sandbox.diff(paths=["a"], patch=True)
        assert [(change.path, change.kind) for change in stale.changes] == [("a", ChangeKind.CHANGE_KIND_MODIFIED)]
        assert "-old\n+new" in stale.changes[0].patch
        sandbox.write_file("a", "newer\n")
    assert "ApplyChanges" in "".join(sandbox.notices)
    assert failure(lambda: sandbox.apply(paths=["a"], digest=stale.digest)).reason == "CONFLICT"
    with pytest.raises(ValueError, match="at least one path"):
        sandbox.apply(paths=[])
    diff = sandbox.diff()
    assert len(diff.changes) == 1503
    assert sandbox.apply(paths=[Path("a")], digest=diff.digest).applied == 1
    assert host(tmp_path, "cat a b; echo mine >b") == "newer\nold\n"
    assert failure(lambda: sandbox.apply(paths=["b"])).reason == "CONFLICT"
    sandbox.apply(paths=["b"], force=True)
    assert sandbox.id in [kept.sandbox_id for kept in client.change_sets()]
    sandbox.discard()
    assert sandbox.id not in [kept.sandbox_id for kept in client.change_sets()]
    assert host(tmp_path, "cat b; ls") == "new\na\nb\n"


def test_commits_arrive_with_git_sync_and_the_notices_say_so(client: Client, clone: Path) -> None:
    with client.launch({"workspace": {"source": clone, "git": "sync"}}) as sandbox:
        sandbox.exec("git switch -qc fix && git commit -q --allow-empty -m inside")
        assert host(clone, "git log -1 --format=%s fix") == "inside\n"
    assert "fix is new, with 1 commit" in "".join(sandbox.notices)

    with client.launch({"workspace": {"source": clone, "git": "private"}}) as apart:
        apart.exec("git commit -q --allow-empty -m apart")
        assert host(clone, f"git log -1 --format=%s {apart.export_git().repositories[0].refs[0].name}") == "apart\n"


def test_git_gets_the_users_credential_only_when_asked_and_pushes_only_where_granted(
    client: Client, clone: Path
) -> None:
    def works(sandbox: Sandbox, script: str) -> bool:
        return sandbox.exec(script, env={"GIT_TERMINAL_PROMPT": "0"}).exit_code == 0

    workspace, push = {"source": clone, "git": "private"}, "git push -q origin HEAD:refs/heads/"
    with client.launch({"workspace": workspace, "network": {"allow": [GIT_HOST], "git_push": ["agent/*"]}}) as granted:
        assert "your credential stays outside" in "".join(granted.notices)
        assert (works(granted, push + "agent/a"), works(granted, push + "b")) == (True, False)

    with client.launch({"workspace": workspace, "network": {"allow": [GIT_HOST]}}) as plain:
        assert not plain.get().spec.secrets
        changed = plain.update_policy(git_push=["b"])
        assert (len(changed.policy.allow), "as you" in "".join(changed.notices)) == (1, True)
        assert works(plain, push + "b")
        assert failure(lambda: plain.update_policy(git_push=["b"], allow=["not a rule"])).reason == "INVALID_ARGUMENT"

    with client.launch({"workspace": workspace, "network": {"mode": "allowlist"}}, git_credentials=True) as reader:
        reader.update_policy(allow=[GIT_HOST])
        assert (works(reader, "git fetch"), works(reader, push + "c")) == (True, False)
    assert host(clone, "git ls-remote -h origin | cut -d/ -f3-") == "agent/a\nb\nmain\n"


def test_a_volume_outlasts_its_sandbox_and_is_listed_resized_and_removed(client: Client) -> None:
    spec = {"volumes": [{"name": "cache", "target": "/cache", "size_bytes": "64MiB"}]}
    with client.launch(spec) as first:
        first.write_file("/cache/f", "kept")
    with client.launch(spec) as second:
        assert second.read_file("/cache/f") == b"kept"
        assert [(volume.name, list(volume.sandboxes)) for volume in client.volumes()] == [("cache", [second.id])]
        assert failure(lambda: client.remove_volume("cache")).reason == "VOLUME_IN_USE"
    assert client.resize_volume("cache", "128MiB").size_bytes == 128 << 20
    client.remove_volume("cache")
    assert not client.volumes()


def test_a_nested_sandbox_makes_namespaces(client: Client, sandbox: Sandbox) -> None:
    with client.launch({"nested": True}) as nested:
        assert [box.exec("unshare -Ur id -u").stdout for box in (sandbox, nested)] == ["", "0\n"]


def test_a_command_runs_as_another_user_of_the_image(client: Client) -> None:
    with client.launch({"image": {"source": os.environ["IMAGE"], "root": True}}) as sandbox:
        assert [sandbox.exec(["/bin/busybox", "id", "-u"], user=user).stdout for user in ("", "app")] == ["0\n", "70\n"]
