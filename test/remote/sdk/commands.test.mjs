import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { create, e2b, eventually, newest, rpc } from "./sdk.mjs";

const { CommandExitError, TimeoutError, NotFoundError, AuthenticationError, InvalidArgumentError } = e2b;
const notRunning = (error) => (newest ? [e2b.SandboxNotRunningError] : [e2b.SandboxNotFoundError, TimeoutError]).some((kind) => error instanceof kind);

test("a command has its output, status, user, directory and variables", async (t) => {
  const { commands } = await create(t, { envs: { A: "sandbox", B: "sandbox" } });
  const out = async (command, options) => (await commands.run(command, options)).stdout;
  assert.equal(await out("whoami; pwd; echo $HOME $A $B; cat", { envs: { B: "é=1" } }), "user\n/home/user\n/home/user sandbox é=1\n");
  assert.equal(await out("whoami; pwd", { user: "root" }), "root\n/root\n");
  assert.equal(await out("mkdir d; cd /; pwd", { cwd: "~" }), "/\n");
  assert.equal(await out("pwd", { cwd: "d" }), "/home/user/d\n");
  await assert.rejects(commands.run("echo out; echo err >&2; exit 3"), (error) => {
    assert.ok(error instanceof CommandExitError);
    assert.deepEqual([error.exitCode, error.stdout, error.stderr, error.error], [3, "out\n", "err\n", "exit status 3"]);
    return true;
  });
  await assert.rejects(commands.run("true", { user: "stranger" }), AuthenticationError);
  await assert.rejects(commands.run("true", { cwd: "/missing" }), (error) => error instanceof InvalidArgumentError && /missing/.test(error.message));
  assert.equal(await out("sleep 600 & echo returned"), "returned\n");
});

test("no output is lost, however fast it comes and however slowly it is read", async (t) => {
  const { commands } = await create(t);
  let calls = 0;
  const onStdout = () => (calls++ === 0 ? new Promise((resolve) => setTimeout(resolve, 300)) : undefined);
  await commands.run("seq 2000000 >numbers");
  const { stdout, stderr } = await commands.run("cat numbers; sha256sum <numbers >&2", { onStdout });
  assert.equal(`${createHash("sha256").update(stdout).digest("hex")}  -\n`, stderr);
});

test("a background command takes input, is listed, and can be killed", async (t) => {
  const { commands } = await create(t);
  const counter = await commands.run("wc -c", { background: true, stdin: true, envs: { K: "v" }, cwd: "/tmp" });
  const sleeper = await commands.run("exec sleep 600", { background: true });
  assert.deepEqual((await commands.list())[0], { pid: counter.pid, cmd: "/bin/bash", args: ["-l", "-c", "wc -c"], envs: { K: "v" }, cwd: "/tmp" });
  await commands.sendStdin(counter.pid, "x".repeat(3_000_000));
  await assert.rejects(commands.sendStdin(counter.pid, "x".repeat(8_000_000)), (error) => error instanceof InvalidArgumentError && /in parts/.test(error.message));
  await commands.closeStdin(counter.pid);
  assert.equal((await counter.wait()).stdout, "3000000\n");
  await assert.rejects(commands.sendStdin(sleeper.pid, "x"), /stdin is closed/);
  await commands.run(`kill -0 ${sleeper.pid}`);
  assert.equal(await commands.kill(sleeper.pid), true);
  await assert.rejects(sleeper.wait(), (error) => error.exitCode === -1 && error.error === "signal: killed");
  assert.equal(await commands.kill(sleeper.pid), false);
  assert.deepEqual(await commands.list(), []);
  await assert.rejects(commands.connect(sleeper.pid), NotFoundError);
});

test("input can be streamed", { skip: !newest }, async (t) => {
  const { commands } = await create(t);
  const head = await commands.run("head -n 2", { background: true, stdin: true });
  const input = commands.streamInput(head.pid);
  await input.send("one\n");
  await input.send("two\n");
  await input.close();
  assert.equal((await head.wait()).stdout, "one\ntwo\n");
  await assert.rejects(commands.streamInput(head.pid).close(), NotFoundError);
});

test("a command goes on without its client, and through a pause", async (t) => {
  const sandbox = await create(t);
  const { commands, files } = sandbox;
  const first = await commands.run("echo before; read a; echo $a; touch said; read b; echo $b", { background: true, stdin: true });
  await eventually("it has begun", () => first.stdout === "before\n");
  await first.disconnect();
  await sandbox.pause();
  assert.equal(await sandbox.isRunning(), false);
  await assert.rejects(commands.run("true"), notRunning);
  await assert.rejects(files.read("/etc/passwd"), notRunning);
  await sandbox.connect();
  await commands.sendStdin(first.pid, "meanwhile\n");
  await eventually("it has written", () => files.exists("said"));
  const second = await commands.connect(first.pid);
  await commands.sendStdin(first.pid, "after\n");
  assert.equal((await second.wait()).stdout, "meanwhile\nafter\n");
});

test("a request resumes a sandbox that has autoResume", async (t) => {
  const sandbox = await create(t, { lifecycle: { onTimeout: "pause", autoResume: true } });
  await sandbox.pause();
  assert.equal((await sandbox.commands.run("echo awake")).stdout, "awake\n");
});

test("a timeout ends the call and the command", async (t) => {
  const { commands } = await create(t);
  await assert.rejects(commands.run("sleep 600", { timeoutMs: 500 }), TimeoutError);
  await eventually("it has been killed", async () => (await commands.list()).length === 0);
  assert.equal((await commands.run("sleep 0.1; echo done", { timeoutMs: 0 })).stdout, "done\n");
});

test("the end of a sandbox is not taken for that of its command", async (t) => {
  const sandbox = await create(t);
  const sleeper = await sandbox.commands.run("sleep 600", { background: true });
  assert.equal(await sandbox.isRunning(), true);
  await sandbox.kill();
  await assert.rejects(sleeper.wait(), notRunning);
  await assert.rejects(sandbox.commands.run("true"), notRunning);
  await assert.rejects(sandbox.files.exists("/"), notRunning);
  assert.equal(await sandbox.isRunning(), false);
});

test("a terminal can be typed at, resized and joined again", async (t) => {
  const { pty } = await create(t);
  let screen = "";
  const onData = (data) => {
    screen += Buffer.from(data).toString();
  };
  const shell = await pty.create({ cols: 91, rows: 17, onData });
  const type = (text) => pty.sendInput(shell.pid, Buffer.from(text));
  await type("stty size; echo $TERM\n");
  await eventually("it has answered", () => screen.includes("17 91\r\nxterm-256color"));
  await shell.disconnect();
  await pty.resize(shell.pid, { cols: 120, rows: 40 });
  const again = await pty.connect(shell.pid, { onData });
  await type("stty size; exit 4\n");
  await assert.rejects(again.wait(), (error) => error.exitCode === 4);
  assert.match(screen, /40 120/);
});

test("a tag names a command, and a quiet stream has pings", async (t) => {
  const sandbox = await create(t);
  const request = Buffer.from(JSON.stringify({ process: { cmd: "sleep", args: ["600"] }, tag: "mine" }));
  const header = Buffer.alloc(5);
  header.writeUInt32BE(request.length, 1);
  const stream = await rpc(sandbox, "process.Process/Start", Buffer.concat([header, request]), {
    "Content-Type": "application/connect+json",
    "Keepalive-Ping-Interval": "1",
  });
  let events = "";
  for await (const chunk of stream.body) {
    const pinged = events.includes("keepalive");
    events += Buffer.from(chunk).toString();
    if (pinged || !events.includes("keepalive")) continue;
    assert.equal((await sandbox.commands.list())[0].tag, "mine");
    assert.equal((await rpc(sandbox, "process.Process/SendSignal", { process: { tag: "mine" }, signal: "SIGNAL_SIGTERM" })).status, 200);
  }
  assert.match(events, /signal: terminated/);
  const unknown = await rpc(sandbox, "process.Process/List", { novelty: true });
  assert.match((await unknown.json()).message, /novelty/);
});

test("only its own token opens a sandbox, and a wrong one reveals nothing", async (t) => {
  const [mine, other] = [await create(t), await create(t)];
  const answer = async (headers) => {
    const response = await rpc(mine, "process.Process/List", {}, headers);
    return `${response.status} ${await response.text()}`;
  };
  assert.equal(await answer({}), "200 {}");
  const unknown = { "E2b-Sandbox-Id": "0123456789abcdef" };
  assert.match(await answer(unknown), /^502 /);
  for (const wrong of [other.envdAccessToken, mine.trafficAccessToken, process.env.E2B_API_KEY]) {
    assert.equal(await answer({ "X-Access-Token": wrong }), await answer(unknown));
  }
  assert.match(await answer({ "X-Access-Token": "" }), /^401 /);
  assert.equal(await answer({ "X-Access-Token": "" }), await answer({ "X-Access-Token": "", ...unknown }));
});

test("the git helpers work", async (t) => {
  const { git, files, commands } = await create(t);
  const [origin, work, copy] = ["origin.git", "work", "copy"].map((name) => `/home/user/${name}`);
  await git.init(origin, { bare: true, initialBranch: "main" });
  await git.init(work, { initialBranch: "main" });
  await git.configureUser("A Tester", "tester@a.test");
  await files.write(`${work}/a`, "one\n");
  assert.equal((await git.status(work)).untrackedCount, 1);
  await git.add(work, { all: true });
  await git.commit(work, "first");
  await git.remoteAdd(work, "origin", origin);
  await git.push(work, { remote: "origin", branch: "main" });
  await git.clone(origin, { path: copy });
  await git.createBranch(copy, "topic");
  assert.equal((await git.branches(copy)).currentBranch, "topic");
  assert.equal((await commands.run("git log --format='%an %s'; cat a", { cwd: copy })).stdout, "A Tester first\none\n");
});
