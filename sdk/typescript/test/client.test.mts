// These run in the test world, against the installed package: see test/sdk.
import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { createReadStream, mkdtempSync, readFileSync, statSync, symlinkSync } from "node:fs";
import { resolve } from "node:path";
import { PassThrough } from "node:stream";
import { after, test } from "node:test";
import {
  Client,
  duration,
  EventType,
  FileEventType,
  FileType,
  IsolationReason,
  IsolationStatus,
  Outcome,
  type Sandbox,
  type Spec,
} from "cordon-sdk";
import { SandboxState } from "cordon-sdk/v1/sandbox";
import { all, eventually } from "./support.mjs";

const client = new Client();
after(() => client.close());

const TREE = "setsid sleep 600 & echo started; wait";
const sleeping = async (sandbox: Sandbox) => (await sandbox.exec("grep -qx sleep /proc/*/comm")).exitCode === 0;

async function* failing(): AsyncGenerator<string> {
  yield "the first half";
  throw new Error("the source broke");
}

test("a command runs as the caller, with its arguments, variables and directory and nothing inherited", async () => {
  const source = mkdtempSync(resolve("workspace"));
  await using sandbox = await client.launch({ workspace: { source } });
  assert.equal((await sandbox.exec(["printf", "[%s]", "a b", "", "$X", "é\n"])).stdout, "[a b][][$X][é\n]");
  const script = 'echo "$A|$CORDON_SOCKET|$PWD"; echo no >&2; echo made >/workspace/f; exit 7';
  const { exitCode, outcome, stdout, stderr } = await sandbox.exec(script, { env: { A: "b" }, cwd: "/tmp" });
  assert.deepEqual([exitCode, outcome, stdout, stderr], [7, Outcome.EXITED, "b||/tmp\n", "no\n"]);
  assert.equal(readFileSync(`${source}/f`, "utf8"), "made\n");
  assert.equal(statSync(`${source}/f`).uid, process.getuid?.());
  assert.notEqual(process.getuid?.(), 0);
});

test("a missing program is a result", async () => {
  await using sandbox = await client.launch();
  const result = await sandbox.exec(["no-such-program"], { stdin: "unread" });
  assert.deepEqual([result.exitCode, result.outcome], [127, Outcome.START_FAILED]);
  assert.match(result.message, /no-such-program/);
});

test("input and output beyond a message's size arrive byte for byte, and output can be capped", async () => {
  await using sandbox = await client.launch();
  const stdin = randomBytes(12 << 20);
  const whole = await sandbox.exec(["cat"], { stdin });
  assert.ok(whole.stdoutBytes.equals(stdin) && !whole.truncated);
  const capped = await sandbox.exec("seq 100000; exit 3", { maxOutputBytes: 4 });
  assert.deepEqual([capped.stdout, capped.truncated, capped.exitCode], ["1\n2\n", true, 3]);
  assert.equal((await sandbox.exec(["head", "-c1"], { stdin })).stdoutBytes[0], stdin[0]);
  assert.equal((await sandbox.exec(["wc", "-c"])).stdout, "0\n");
});

test("output is not cut inside a character", async () => {
  await using sandbox = await client.launch();
  const kept = [];
  for (let n = 1; n <= 10; n++) kept.push((await sandbox.exec(["printf", "é€😀a"], { maxOutputBytes: n })).stdout);
  assert.deepEqual(kept, ["", "é", "é", "é", "é€", "é€", "é€", "é€", "é€😀", "é€😀a"]);
});

test("merged output keeps its order", async () => {
  await using sandbox = await client.launch();
  const merged = await sandbox.exec("for i in $(seq 200); do echo o; echo e >&2; done", { mergeStderr: true });
  assert.deepEqual([merged.stdout, merged.stderr], ["o\ne\n".repeat(200), ""]);
});

test("another user needs a sandbox whose commands are root", async () => {
  await using sandbox = await client.launch();
  await assert.rejects(sandbox.exec("true", { user: "postgres" }), /has one user/);
});

test("a streamed command answers while it runs, and takes signals", async () => {
  await using sandbox = await client.launch();
  const stdin = new PassThrough();
  await using command = await sandbox.spawn('trap "echo bye; exit 5" TERM; while read x; do echo "$x" >&2; done', {
    stdin,
  });
  for (const line of ["one\n", "two\n"]) {
    stdin.write(line);
    for await (const { stream, data } of command) {
      assert.deepEqual([stream, `${data}`], ["stderr", line]);
      break;
    }
  }
  await command.kill();
  const { exitCode, stdout } = await command.wait();
  assert.deepEqual([exitCode, stdout], [5, "bye\n"]);
  await command.kill("SIGKILL");
});

test("a timeout kills the tree and leaves a result", async () => {
  await using sandbox = await client.launch();
  const { exitCode, outcome } = await sandbox.exec(TREE, { timeoutMs: 200 });
  assert.deepEqual([exitCode, outcome], [124, Outcome.TIMED_OUT]);
  assert.ok(!(await sleeping(sandbox)));
  await assert.rejects(sandbox.exec("true", { timeoutMs: 0 }), RangeError);
});

test("an abort kills the tree and throws its reason", async () => {
  await using sandbox = await client.launch();
  const abort = new AbortController();
  const refused = assert.rejects(sandbox.exec(TREE, { signal: abort.signal }), /enough/);
  await eventually("the tree to start", () => sleeping(sandbox));
  abort.abort(new Error("enough"));
  await refused;
  await eventually("the tree to end", async () => !(await sleeping(sandbox)));
  await assert.rejects(sandbox.exec("touch ran", { signal: abort.signal }), /enough/);
  assert.deepEqual(await all(sandbox.listFiles()), []);
});

test("disposing of a command kills its tree", async () => {
  await using sandbox = await client.launch();
  const command = await sandbox.spawn(TREE);
  await eventually("the tree to start", () => sleeping(sandbox));
  await command[Symbol.asyncDispose]();
  await eventually("the tree to end", async () => !(await sleeping(sandbox)));
  await assert.rejects(command.wait(), { name: "AbortError" });
});

test("a source that fails is never taken for the end of the data", async () => {
  await using sandbox = await client.launch();
  await sandbox.writeFile("f", "old");
  await assert.rejects(sandbox.writeFile("f", failing()), /the source broke/);
  await assert.rejects(sandbox.exec("cat && echo new >f", { stdin: failing() }), /the source broke/);
  await assert.rejects(sandbox.writeFile("f", createReadStream("missing")), { code: "ENOENT" });
  await assert.rejects(sandbox.exec("cat && echo new >f", { stdin: createReadStream("missing") }), { code: "ENOENT" });
  await eventually("the command to end", async () => {
    const { commands } = await client.api.call("listCommands", { sandbox: sandbox.id });
    return commands.every(({ result }) => result);
  });
  assert.equal(`${await sandbox.readFile("f")}`, "old");
});

test("files are watched, read in part, renamed, changed and removed", async () => {
  await using sandbox = await client.launch();
  const events = await sandbox.watchFiles(".");
  await sandbox.writeFile("f", "0123456789");
  const { value: first } = await events.next();
  assert.deepEqual([first?.type, first?.name], [FileEventType.CREATE, "f"]);
  await events.return();
  assert.equal(`${await sandbox.readFile("f", { offset: 2, length: 3 })}`, "234");
  await assert.rejects(sandbox.readFile("f", { length: 0 }), { reason: "INVALID_ARGUMENT" });
  await sandbox.writeFile("a/b/c", "");
  assert.equal((await sandbox.rename("f", "a/g")).path, "/workspace/a/g");
  await sandbox.changeFile("a/g", { mode: 0o700 });
  const { mode, uid } = await sandbox.stat("a/g");
  assert.deepEqual([mode, uid], [0o700, process.getuid?.()]);
  assert.equal((await all(sandbox.listFiles("a", { depth: 1 }))).length, 1);
  await assert.rejects(sandbox.stat("a", { user: "root" }), { reason: "INVALID_ARGUMENT", message: /other users/ });
  await sandbox.remove("a", { recursive: true });
  assert.deepEqual(await all(sandbox.listFiles()), []);
});

test("files are written, read and listed", async () => {
  await using sandbox = await client.launch();
  const data = randomBytes(6 << 20);
  const { path, mode, sizeBytes } = await sandbox.writeFile("a/é", data, { mode: 0o600 });
  assert.deepEqual([path, mode, sizeBytes], ["/workspace/a/é", 0o600, BigInt(data.length)]);
  assert.ok((await sandbox.readFile(path)).equals(data));
  await sandbox.writeFile("empty", "");
  assert.equal((await sandbox.readFile("empty")).length, 0);
  assert.deepEqual((await all(sandbox.listFiles())).map((file) => file.path).sort(), [path, "/workspace/empty"]);
  assert.ok((await all(sandbox.listFiles(".", { allTypes: true }))).some(({ type }) => type === FileType.DIRECTORY));
  await assert.rejects(sandbox.readFile("missing"), { name: "CordonError", reason: "PATH_NOT_FOUND" });
  await assert.rejects(sandbox.writeFile("/usr/f", data), { name: "CordonError", message: /\/usr\/f/ });
});

test("a policy change opens and closes a host, and counters and events show it", async () => {
  await using sandbox = await client.launch({ network: { allow: ["a.test"] } });
  const followed = all(sandbox.events({ follow: true }));
  const curl = () => sandbox.exec("curl -sS http://b.test/");
  assert.equal((await curl()).denials[0]?.suggestedRule, "b.test");
  const { policy } = await sandbox.updatePolicy({ allow: ["b.test"], durationMs: 600_000 });
  assert.ok(policy?.allow.find(({ rule }) => rule === "b.test")?.expireTime);
  assert.match((await curl()).stdout, /^b.test \//);
  assert.ok((await sandbox.counters()).hosts.some(({ host, rxBytes }) => host === "b.test" && rxBytes > 0n));
  await sandbox.updatePolicy({ revoke: ["b.test"] });
  assert.notEqual((await curl()).exitCode, 0);
  await sandbox.teardown();
  const events = await followed;
  assert.ok(events.some(({ type, host }) => type === EventType.REFUSED && host === "b.test"));
  assert.equal(events.at(-1)?.type, EventType.ENDED);
  assert.deepEqual(await all(sandbox.events({ after: events.at(-3) })), events.slice(-2));
});

test("await using tears down when its block throws, and the report follows", async () => {
  const handle = client.sandbox("thrown");
  await assert.rejects(async () => {
    await using sandbox = await client.launch({ name: "thrown", labels: { k: "v" } });
    assert.equal((await client.list({ k: "v" }))[0]?.id, sandbox.id);
    const report = await handle.isolation();
    assert.ok(report.status === IsolationStatus.SANDBOXED && report.mechanisms?.seccomp);
    throw new Error("thrown");
  }, /^Error: thrown$/);
  assert.deepEqual(await client.list({ k: "v" }), []);
  assert.equal((await handle.isolation()).status, IsolationStatus.UNKNOWN);
});

test("closing a client ends its calls and its tied sandboxes, and no other client's", async () => {
  const other = new Client();
  const spec = { lifetime: { endsWithClient: true, maxAge: duration(600_000) } };
  await using ours = await client.launch(spec);
  const theirs = await other.launch(spec);
  const cut = assert.rejects((await theirs.spawn(TREE)).wait(), /closed/);
  other.close();
  await cut;
  await eventually("its end", async () => (await client.sandbox(theirs.id).get()).state === SandboxState.ENDED);
  assert.equal((await ours.exec("true")).exitCode, 0);
});

test("a bad spec names its field, and nothing is launched", async () => {
  for (const [spec, reason, field] of [
    [{ limits: { memoryBytes: 1n } }, "INVALID_ARGUMENT", /memory/],
    [{ network: { denny: ["a.test"] } }, "UNKNOWN_FIELD", /^spec.network.denny$/],
    [{ mounts: [{ source: "/usr", readOnly: true }] }, "UNKNOWN_FIELD", /^spec.mounts\[0\].readOnly$/],
    [{ network: { deny: "a.test" } }, "INVALID_ARGUMENT", /^spec.network.deny$/],
    [{ workspace: "/tmp" }, "INVALID_ARGUMENT", /^spec.workspace$/],
    [{ mounts: [{ source: "/usr", writable: "false" }] }, "INVALID_ARGUMENT", /^spec.mounts\[0\].writable$/],
    [{ network: { deny: [undefined] } }, "INVALID_ARGUMENT", /^spec.network.deny\[0\]$/],
    [{ network: { mode: "closed" } }, "INVALID_ARGUMENT", /^spec.network.mode$/],
    [{ limits: { memoryBytes: "lots" } }, "INVALID_ARGUMENT", /^spec.limits.memoryBytes$/],
    [{ env: ["A=b"] }, "INVALID_ARGUMENT", /^spec.env$/],
    [{ env: new Map([["A", "b"]]) }, "INVALID_ARGUMENT", /^spec.env$/],
    [{ env: { A: undefined } }, "INVALID_ARGUMENT", /^spec.env\[A\]$/],
  ] as const) {
    await assert.rejects(client.launch(spec as unknown as Spec), { name: "CordonError", reason, field });
  }
  assert.deepEqual(await client.list(), []);
  await assert.rejects(client.sandbox("nobody").exec("true"), { reason: "SANDBOX_NOT_FOUND" });
});

test("an option that does not exist is an error, and nothing runs", async () => {
  await using sandbox = await client.launch();
  const misspelt = { timeout: 1 } as object;
  for (const call of [
    () => sandbox.exec("touch ran", misspelt),
    () => sandbox.spawn("touch ran", misspelt),
    () => sandbox.writeFile("ran", "", misspelt),
    () => all(sandbox.listFiles(".", misspelt)),
    () => all(sandbox.events(misspelt)),
    async () => new Client(misspelt),
  ]) {
    await assert.rejects(call, { reason: "UNKNOWN_FIELD", field: "timeout" });
  }
  await assert.rejects(sandbox.exec("touch", ["ran"] as object), { reason: "INVALID_ARGUMENT", field: "options" });
  assert.deepEqual(await all(sandbox.listFiles()), []);
  assert.equal((await sandbox.exec("echo $PATH", { env: process.env as Record<string, string> })).exitCode, 0);
});

test("with no supervisor the error says what to do, and isolation is unknown", async () => {
  const socket = resolve("odd %41 #?.sock");
  using absent = new Client({ socket });
  await assert.rejects(absent.launch(), { reason: "UNREACHABLE", message: /sudo supervisor.* --socket '.*odd %41/ });
  await assert.rejects(absent.sandbox("any").exec("true"), { reason: "UNREACHABLE" });
  const { status, reason } = await absent.sandbox("any").isolation();
  assert.deepEqual([status, reason], [IsolationStatus.UNKNOWN, IsolationReason.UNREACHABLE]);
  symlinkSync(process.env.CORDON_SOCKET ?? "", socket);
  await eventually("a connection", () => absent.list().then(Boolean, () => false));
});
