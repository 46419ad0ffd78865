"""These run in the test world, against the installed package: see test/sdk."""

import asyncio
import gc
import io
import os
import queue
import signal
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, failure

from cordon import (
    Client,
    EventType,
    FileEventType,
    FileType,
    IsolationReason,
    IsolationStatus,
    Lifetime,
    Network,
    Outcome,
    Sandbox,
    SandboxState,
    Spec,
    Workspace,
)
from cordon.v1.supervisor_pb2 import ListCommandsRequest

TREE = "setsid sleep 600 & echo started; wait"


def sleeping(sandbox: Sandbox) -> bool:
    return sandbox.exec("grep -qx sleep /proc/*/comm").exit_code == 0


def test_a_command_runs_as_the_caller_with_what_it_is_given_and_nothing_inherited(
    client: Client, tmp_path: Path
) -> None:
    with client.launch(Spec(workspace=Workspace(source=str(tmp_path)))) as sandbox:
        assert sandbox.exec(["printf", "[%s]", "a b", "", "$X", b"\xff"]).stdout_bytes == b"[a b][][$X][\xff]"
        script = 'echo "$A|$CORDON_SOCKET|$PWD"; echo no >&2; echo made >/workspace/f; exit 7'
        result = sandbox.exec(script, env={"A": "é"}, cwd=Path("/tmp"))
    assert (result.exit_code, result.stdout, result.stderr) == (7, "é||/tmp\n", "no\n")
    assert (tmp_path / "f").read_text() == "made\n"
    assert (tmp_path / "f").stat().st_uid == os.getuid() != 0


def test_a_missing_program_is_a_result(sandbox: Sandbox) -> None:
    result = sandbox.exec(["no-such-program"], stdin="unread")
    assert (result.exit_code, result.outcome) == (127, Outcome.OUTCOME_START_FAILED)
    assert "no-such-program" in result.message


def test_input_and_output_beyond_a_message_arrive_byte_for_byte_and_output_can_be_capped(sandbox: Sandbox) -> None:
    data = os.urandom(12 << 20)
    whole = sandbox.exec(["cat"], stdin=io.BytesIO(data))
    assert (whole.stdout_bytes == data, whole.truncated) == (True, False)
    capped = sandbox.exec("seq 100000; exit 3", max_output_bytes=4)
    assert (capped.stdout, capped.truncated, capped.exit_code) == ("1\n2\n", True, 3)
    assert sandbox.exec(["head", "-c1"], stdin=data).stdout_bytes == data[:1]
    assert sandbox.exec(["wc", "-c"]).stdout == "0\n"


def test_output_is_not_cut_inside_a_character(sandbox: Sandbox) -> None:
    kept = [sandbox.exec(["printf", "é€😀a"], max_output_bytes=n).stdout for n in range(1, 11)]
    assert kept == ["", "é", "é", "é", "é€", "é€", "é€", "é€", "é€😀", "é€😀a"]


def test_merged_output_keeps_its_order(sandbox: Sandbox) -> None:
    merged = sandbox.exec("for i in $(seq 200); do echo o; echo e >&2; done", merge_stderr=True)
    assert (merged.stdout, merged.stderr) == ("o\ne\n" * 200, "")


def test_another_user_needs_a_sandbox_whose_commands_are_root(sandbox: Sandbox) -> None:
    assert "has one user" in str(failure(lambda: sandbox.exec("true", user="postgres")))


def test_a_streamed_command_answers_while_it_runs_and_takes_signals(sandbox: Sandbox) -> None:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    script = 'trap "echo bye; exit 5" TERM; while read x; do echo "$x" >&2; done'
    with sandbox.spawn(script, stdin=iter(lines.get, b"")) as command:
        for line in (b"one\n", b"two\n"):
            lines.put(line)
            assert next(iter(command)) == ("stderr", line)
        command.kill()
        result = command.wait()
        command.kill(signal=signal.SIGKILL)
    lines.put(b"")
    assert (result.exit_code, result.stdout) == (5, "bye\n")


def test_a_timeout_kills_the_tree_and_leaves_a_result(sandbox: Sandbox) -> None:
    result = sandbox.exec(TREE, timeout=0.2)
    assert (result.exit_code, result.outcome) == (124, Outcome.OUTCOME_TIMED_OUT)
    assert not sleeping(sandbox)
    with pytest.raises(ValueError, match="above 0"):
        sandbox.exec("true", timeout=0)


def test_an_abort_from_another_thread_kills_the_tree(sandbox: Sandbox) -> None:
    with ThreadPoolExecutor() as pool, sandbox.spawn(TREE) as command:
        waiting = pool.submit(command.wait)
        eventually("the tree to start", lambda: sleeping(sandbox))
        command.abort()
        assert failure(waiting.result).reason == failure(command.wait).reason == "ABORTED"
    eventually("the tree to end", lambda: not sleeping(sandbox))


def test_a_command_that_nobody_keeps_runs_on_and_is_forgotten_once_it_is_over(sandbox: Sandbox) -> None:
    kept = weakref.ref(sandbox.spawn(TREE))
    eventually("the tree to start", lambda: sleeping(sandbox))
    gc.collect()
    command = kept()
    assert command
    command.kill()
    assert command.wait().exit_code == 128 + signal.SIGTERM
    del command
    eventually("it to be collected", lambda: gc.collect() >= 0 and kept() is None)


def test_a_dict_spec_takes_paths(client: Client, tmp_path: Path) -> None:
    (tmp_path / "f").write_text("seen")
    with client.launch({"mounts": [{"source": tmp_path, "target": Path("/data")}]}) as sandbox:
        assert sandbox.read_file("/data/f") == b"seen"


def test_a_keyboard_interrupt_kills_the_tree(sandbox: Sandbox) -> None:
    def interrupt() -> None:
        eventually("the tree to start", lambda: sleeping(sandbox))
        signal.raise_signal(signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            sandbox.exec(TREE)
    eventually("the tree to end", lambda: not sleeping(sandbox))


def test_cancelling_an_asyncio_task_kills_the_tree(sandbox: Sandbox) -> None:
    async def run() -> None:
        with sandbox.spawn(TREE) as command:
            eventually("the tree to start", lambda: sleeping(sandbox))
            await asyncio.to_thread(command.wait)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(run(), 0.01))
    eventually("the tree to end", lambda: not sleeping(sandbox))


def test_a_source_that_fails_is_never_taken_for_the_end_of_the_data(client: Client, sandbox: Sandbox) -> None:
    def failing() -> Iterator[str]:
        yield "the first half"
        raise OSError("the source broke")

    sandbox.write_file("f", "old")
    with pytest.raises(OSError, match="the source broke"):
        sandbox.write_file("f", failing())
    with pytest.raises(OSError, match="the source broke"):
        sandbox.exec("cat && echo new >f", stdin=failing())
    request = ListCommandsRequest(sandbox=sandbox.id)
    eventually("its end", lambda: all(c.HasField("result") for c in client.stub.ListCommands(request).commands))
    assert sandbox.read_file("f") == b"old"


def test_files_are_watched_read_in_part_renamed_changed_and_removed(sandbox: Sandbox) -> None:
    events = sandbox.watch_files()
    sandbox.write_file("f", "0123456789")
    first = next(events)
    assert (first.type, first.name) == (FileEventType.FILE_EVENT_TYPE_CREATE, "f")
    assert sandbox.read_file("f", offset=2, length=3) == b"234"
    with pytest.raises(ValueError, match="length"):
        sandbox.read_file("f", length=0)
    sandbox.write_file("a/b/c", "")
    assert sandbox.rename("f", "a/g").path == "/workspace/a/g"
    sandbox.change_file("a/g", mode=0o700)
    entry = sandbox.stat("a/g")
    assert (entry.mode, entry.uid) == (0o700, os.getuid())
    assert [file.path for file in sandbox.list_files("a", depth=1)] == [entry.path]
    assert "other users" in str(failure(lambda: sandbox.stat("a", user="root")))
    sandbox.remove("a", recursive=True)
    assert not list(sandbox.list_files())


def test_files_are_written_read_and_listed(sandbox: Sandbox) -> None:
    data = os.urandom(6 << 20)
    entry = sandbox.write_file(b"a/\xff", data, mode=0o600)
    assert (os.fsencode(entry.path), entry.mode, entry.size_bytes) == (b"/workspace/a/\xff", 0o600, len(data))
    assert sandbox.read_file(entry.path) == data
    sandbox.write_file(Path("empty"), "")
    assert sandbox.read_file("empty") == b""
    assert sorted(file.path for file in sandbox.list_files()) == [entry.path, "/workspace/empty"]
    assert FileType.FILE_TYPE_DIRECTORY in {file.type for file in sandbox.list_files(all_types=True)}
    assert failure(lambda: sandbox.read_file("missing")).reason == "PATH_NOT_FOUND"
    assert "/usr/f" in str(failure(lambda: sandbox.write_file("/usr/f", data)))


def test_a_policy_change_opens_and_closes_a_host_and_counters_and_events_show_it(sandbox: Sandbox) -> None:
    curl = "curl -sS http://b.test/"
    followed = sandbox.events(follow=True)
    assert next(followed).type == EventType.EVENT_TYPE_LAUNCHED
    assert sandbox.exec(curl).denials[0].suggested_rule == "b.test"
    policy = sandbox.update_policy(allow=["b.test"], duration=600).policy
    assert [rule.rule for rule in policy.allow if rule.HasField("expire_time")] == ["b.test"]
    assert sandbox.exec(curl).stdout.startswith("b.test /")
    assert [host.host for host in sandbox.counters().hosts if host.rx_bytes] == ["b.test"]
    sandbox.update_policy(revoke=["b.test"])
    assert sandbox.exec(curl).exit_code != 0
    with pytest.raises(TypeError):
        sandbox.update_policy(deny="b.test")
    sandbox.teardown()
    events = list(followed)
    assert (EventType.EVENT_TYPE_REFUSED, "b.test") in {(event.type, event.host) for event in events}
    assert events[-1].type == EventType.EVENT_TYPE_ENDED
    assert list(sandbox.events(after=events[-3])) == events[-2:]


def test_with_tears_down_when_its_block_raises_and_the_report_follows(client: Client) -> None:
    handle = client.sandbox("raised")

    def use() -> None:
        with client.launch(Spec(name="raised", labels={"k": "v"})) as sandbox:
            assert [record.id for record in client.list({"k": "v"})] == [sandbox.id]
            report = handle.isolation()
            assert (report.status, report.mechanisms.seccomp) == (IsolationStatus.ISOLATION_STATUS_SANDBOXED, True)
            raise LookupError

    with pytest.raises(LookupError):
        use()
    assert not client.list({"k": "v"})
    assert handle.isolation().status == IsolationStatus.ISOLATION_STATUS_UNKNOWN


def test_closing_a_client_ends_its_calls_and_its_tied_sandboxes_and_no_other_clients(client: Client) -> None:
    spec = Spec(lifetime=Lifetime(ends_with_client=True))
    with client.launch(spec) as ours:
        with Client() as other:
            theirs = other.launch(spec)
            command = theirs.spawn(TREE)
        assert failure(command.wait).reason == "ABORTED"
        eventually("its end", lambda: client.sandbox(theirs.id).get().state == SandboxState.SANDBOX_STATE_ENDED)
        assert ours.exec("true").exit_code == 0


def test_a_bad_spec_names_its_field_and_nothing_is_launched(client: Client) -> None:
    error = failure(lambda: client.launch({"limits": {"memory_bytes": 1}}))
    assert (error.reason, "memory" in error.field) == ("INVALID_ARGUMENT", True)
    with pytest.raises(ValueError, match="denny"):
        client.launch({"network": {"denny": ["a.test"]}})
    with pytest.raises(TypeError, match=r"network\.deny.*'intranet'"):
        client.launch(Spec(network=Network(allow=["a.test"], deny="intranet")))
    assert not client.list()
    assert failure(lambda: client.sandbox("nobody").exec("true")).reason == "SANDBOX_NOT_FOUND"


def test_with_no_supervisor_the_error_says_what_to_do_and_isolation_is_unknown() -> None:
    socket = Path("odd %41 #?.sock").absolute()
    with Client(socket) as absent:
        error = failure(absent.launch)
        assert (error.reason, "sudo supervisor" in str(error)) == ("UNREACHABLE", True)
        assert f" --socket '{socket}'`" in str(error)
        assert failure(lambda: absent.sandbox("any").exec("true")).reason == "UNREACHABLE"
        report = absent.sandbox("any").isolation
        assert report().status == IsolationStatus.ISOLATION_STATUS_UNKNOWN
        assert report().reason == IsolationReason.ISOLATION_REASON_UNREACHABLE
        socket.symlink_to(os.environ["CORDON_SOCKET"])
        eventually("a connection", lambda: report().reason == IsolationReason.ISOLATION_REASON_NO_SUCH_SANDBOX)
