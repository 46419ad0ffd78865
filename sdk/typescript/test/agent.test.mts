// What a program needs to run an agent. These run in the test world: see test/sdk/fixtures_test.go.
import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { connect } from "node:net";
import { resolve } from "node:path";
import { after, test } from "node:test";
import { ChangeKind, Client, type CordonError, GitMode, NetworkMode, type Sandbox, secretFromEnv } from "cordon-sdk";
import { SecretForm } from "cordon-sdk/v1/route";
import { callApi, eventually, readUntil } from "./support.mjs";

const client = new Client();
after(() => client.close());

const { API_TOKEN = "", GIT_HOST = "", GIT_URL = "", NOTATION = "" } = process.env;
const scratch = () => mkdtempSync(resolve("workspace"));
const host = (cwd: string, script: string) => execSync(script, { cwd, encoding: "utf8" });

function clone(): string {
  const source = scratch();
  host(source, `git clone -q ${GIT_URL} .`);
  return source;
}

test("enums are taken by name, and a oneof's member by itself", async () => {
  await using sandbox = await client.launch({
    workspace: { source: clone(), git: "private" },
    network: { mode: "NETWORK_MODE_ALLOWLIST" },
    filesystem: "scoped",
    limits: { memoryBytes: 256 << 20 },
    tmpfs: [{ target: "/cache", sizeBytes: "1MiB" }],
    secrets: [{ hosts: ["api.example"], form: "bearer", secret: { value: API_TOKEN } }],
  });
  const { spec } = await sandbox.get();
  assert.deepEqual(
    [spec?.workspace?.git, spec?.network?.mode, spec?.tmpfs[0]?.sizeBytes, spec?.secrets[0]?.form],
    [GitMode.PRIVATE, NetworkMode.ALLOWLIST, 1n << 20n, SecretForm.BEARER],
  );
  // @ts-expect-error The types know the names too.
  const misspelt = client.launch({ workspace: { git: "privat" } });
  await assert.rejects(misspelt, { field: "spec.workspace.git", message: /readonly, hidden, shared, private, sync/ });
  await assert.rejects(client.launch({ secrets: [{ secret: { value: "a", file: "/b" } }] }), /only one of/);
  // A record's spec, with plain objects mixed in, is a spec.
  await using again = await client.launch({ ...spec, secrets: [], limits: { memoryBytes: "128M" } });
  assert.equal((await again.get()).spec?.limits?.memoryBytes, 128n << 20n);
});

test("sizes and durations are read as supctl reads them", async () => {
  const { sizes, nanos }: Record<"sizes" | "nanos", Record<string, string>> = JSON.parse(NOTATION);
  const read = async (maxSendBytes: string, maxAge: string) => {
    await using sandbox = await client.launch({ network: { mode: "allowlist", maxSendBytes }, lifetime: { maxAge } });
    const { spec } = await sandbox.get();
    const { seconds = 0n, nanos = 0 } = spec?.lifetime?.maxAge ?? {};
    return [`${spec?.network?.maxSendBytes}`, `${seconds * 1_000_000_000n + BigInt(nanos)}`];
  };
  for (const [text, want] of Object.entries(sizes)) {
    if (want) assert.equal((await read(text, "1h"))[0], want, text);
    else await assert.rejects(read(text, "1h"), { field: "spec.network.maxSendBytes" }, text);
  }
  for (const [text, want] of Object.entries(nanos)) {
    if (want) assert.equal((await read("1k", text))[1], want, text);
    else await assert.rejects(read("1k", text), { field: "spec.lifetime.maxAge" }, text);
  }
});

test("a secret works at its host and stays outside, and can be added and rotated", async () => {
  const secret = secretFromEnv("API_TOKEN", { hosts: ["api.example"] });
  await using sandbox = await client.launch({ secrets: [secret] });
  assert.equal(await callApi(sandbox), "real token\n");
  assert.ok(!(await sandbox.exec("env")).stdout.includes(API_TOKEN));
  assert.deepEqual(await sandbox.rotateSecret("API_TOKEN", { value: API_TOKEN.replace("real", "next") }), []);
  assert.equal(await callApi(sandbox), "next token\n");

  await using later = await client.launch({ network: { mode: "allowlist" } });
  assert.equal(await callApi(later), "");
  await later.updatePolicy({ secrets: [secret] });
  assert.equal(await callApi(later), "real token\n");

  assert.throws(() => secretFromEnv("UNSET", { hosts: ["api.example"] }), /UNSET is not set/);
  assert.throws(
    () => secretFromEnv(API_TOKEN, {}),
    (error: Error) => !error.message.includes(API_TOKEN),
  );
  const named = { secrets: [{ hosts: ["api.example"], secret: { env: "API_TOKEN" } }] };
  await assert.rejects(client.launch(named), /secretFromEnv/);
  await assert.rejects(later.updatePolicy(named), /secretFromEnv/);
});

test("a profile comes from supctl, and the spec wins over it", async () => {
  await using sandbox = await client.launch({ env: { ALSO: "spec" } }, { profiles: ["tracker"] });
  assert.equal(await callApi(sandbox), "real token\n");
  assert.equal((await sandbox.exec("echo $FROM $ALSO; cat ~/.tracker")).stdout, "profile spec\nconfigured");
  await using offline = await client.launch({ network: { mode: "none" } }, { profiles: ["tracker"] });
  assert.match(offline.notices.join(), /the secret api is left out/);
  await assert.rejects(client.launch({}, { profiles: ["trackr"] }), { field: "profiles", message: /trackr/ });
  await assert.rejects(client.launch({ profiles: ["tracker"] } as object), /launch\(spec, \{ profiles \}\)/);
});

test("supctl gets no secret as an argument, and is not taken from the workspace", async () => {
  const source = scratch();
  const script = `#!/bin/sh\necho "$@" >${source}/ran; exec ${host("/", "command -v supctl").trim()} "$@"`;
  writeFileSync(`${source}/supctl`, script, { mode: 0o755 });
  const spec = { workspace: { source }, secrets: [{ name: "api", secret: { value: API_TOKEN } }] };
  const [options, path] = [{ profiles: ["tracker"] }, process.env.PATH];
  try {
    process.env.PATH = `${source}:${path}`;
    await using _ = await client.launch(spec, options);
    process.env.PATH = source;
    await assert.rejects(client.launch(spec, options), { reason: "SUPCTL_FAILED", message: /not on the PATH/ });
    await using plain = await client.launch();
    assert.ok(plain.id && !existsSync(`${source}/ran`));
  } finally {
    process.env.PATH = path;
  }
  using named = new Client({ supctl: `${source}/supctl` });
  await using sandbox = await named.launch(spec, options);
  assert.equal(await callApi(sandbox), "real token\n");
  assert.ok(!readFileSync(`${source}/ran`, "utf8").includes(API_TOKEN));
  for (const supctl of ["/missing", "/bin/false"]) {
    using broken = new Client({ supctl });
    await assert.rejects(broken.launch(spec, options), { reason: "SUPCTL_FAILED" });
  }
});

test("a terminal has its size, takes keys and is resized", async () => {
  await using sandbox = await client.launch();
  assert.equal((await sandbox.exec("cat; stty size", { terminal: true })).stdout, "24 80\r\n");
  const script = 'trap "echo winch" WINCH; stty size; sleep 600 & wait; read x; echo "$x!"; stty size; exec cat';
  await using command = await sandbox.spawn(script, { terminal: { columns: 100, rows: 30 } });
  await readUntil(command, "30 100\r\n");
  assert.throws(() => command.resize({ columns: 1e6, rows: 1 }), /65535/);
  assert.throws(() => command.resize({ columns: -1, rows: 1 }), /whole number/);
  await eventually("the shell to wait", async () => !(await sandbox.exec("grep -qx sleep /proc/*/comm")).exitCode);
  command.resize({ columns: 120, rows: 40 });
  await readUntil(command, "winch");
  command.write("é\n");
  await readUntil(command, "é!\r\n40 120\r\n");
  command.write("echoed\n");
  await readUntil(command, "echoed\r\nechoed\r\n");
  command.write("\x03");
  assert.equal((await command.wait()).exitCode, 130);
  command.write("dropped");
});

test("input can be written to a pipe only if that is open", async () => {
  await using sandbox = await client.launch();
  await using command = await sandbox.spawn("rev", { openStdin: true });
  assert.throws(() => command.resize({ columns: 1, rows: 1 }), /no terminal/);
  command.write("ab");
  command.write(Buffer.from("c\n"));
  command.endInput();
  assert.throws(() => command.write("late"), /not open/);
  assert.equal((await command.wait()).stdout, "cba\n");
  await using closed = await sandbox.spawn("cat");
  assert.throws(() => closed.write("x"), /not open/);
});

test("a detached command outlives its client and its attachments", async () => {
  await using sandbox = await client.launch();
  const other = new Client();
  const { id } = await other.sandbox(sandbox.id).spawnDetached("echo ready; cat; exit 3", { openStdin: true });
  other.close();
  const command = sandbox.command(id);
  const first = await command.attach();
  first.write("one\n");
  await readUntil(first, "ready\none\n");
  await first[Symbol.asyncDispose]();
  await assert.rejects(command.wait({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  assert.deepEqual(
    (await sandbox.commands()).map(({ id, detached, result }) => [id, detached, result]),
    [[id, true, undefined]],
  );
  await using second = await command.attach({ offsets: first.offsets, stdin: "two\n" });
  assert.equal((await second.wait()).stdout, "two\n");
  const { exitCode, stdout, truncated } = await command.wait();
  assert.deepEqual([exitCode, stdout, truncated], [3, "ready\none\ntwo\n", false]);

  const sleeper = await sandbox.spawnDetached(["sleep", "600"]);
  await sleeper.kill();
  assert.equal((await sleeper.wait()).exitCode, 143);
  assert.equal((await (await sandbox.spawnDetached(["no-such-program"])).wait()).exitCode, 127);
  await assert.rejects(sandbox.command("999").wait(), { reason: "COMMAND_NOT_FOUND" });
});

test("a detached command's output that is no longer kept is counted, in whole characters", async () => {
  await using sandbox = await client.launch();
  const command = await sandbox.spawnDetached("yes € | tr -d '\\n' | head -c 3000000");
  await eventually("its end", async () => Boolean((await sandbox.commands())[0]?.result));
  await using attachment = await command.attach();
  const { stdout, stdoutBytes, truncated } = await attachment.wait();
  assert.ok(truncated && /^€+$/.test(stdout));
  assert.equal(attachment.droppedBytes + BigInt(stdoutBytes.length), 3_000_000n);
});

test("a port is forwarded in both directions, until the sandbox's end", async () => {
  await using sandbox = await client.launch();
  const errors: unknown[] = [];
  const { host, port } = await sandbox.forward(3000, { onError: (error) => errors.push(error) });
  assert.equal(host, "127.0.0.1");
  const exchange = async (data: Buffer) => Buffer.concat(await connect({ host, port }).end(data).toArray());
  await assert.rejects(exchange(Buffer.from("x")), { code: /ECONNRESET|EPIPE/ });
  assert.equal((errors[0] as CordonError).reason, "PORT_UNREACHABLE");

  // The server answers only after the end of its input.
  const server = `$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3000", Listen => 9); print STDERR "up"; undef $/;
    while ($c = $s->accept) { $all = <$c>; print $c $all; close $c }`;
  await using command = await sandbox.spawn(["perl", "-MIO::Socket::INET", "-e", server]);
  await readUntil(command, "up");
  for (const data of [randomBytes(6 << 20), Buffer.from("x")]) assert.ok((await exchange(data)).equals(data));
  const open = connect({ host, port }).on("error", () => {});
  await once(open, "connect");
  const cut = new Promise((closed) => open.resume().once("close", closed));
  await sandbox.teardown();
  await cut;
  await assert.rejects(exchange(Buffer.from("x")), { code: "ECONNREFUSED" });
  await assert.rejects(sandbox.forward(0), { field: "port" });
});

test("changes are reviewed, applied in part, and discarded", async () => {
  const source = scratch();
  host(source, "echo old | tee a b");
  await using sandbox = await client.launch({ workspace: { source, copyOnWrite: true } });
  await sandbox.exec("echo new | tee a b; mkdir many; cd many; seq -f %0200g 1500 | xargs touch");
  const stale = await sandbox.diff({ paths: ["a"], patch: true });
  assert.deepEqual(
    stale.changes.map(({ path, kind }) => [path, kind]),
    [["a", ChangeKind.MODIFIED]],
  );
  assert.match(stale.changes[0]?.patch ?? "", /-old\n\+new/);
  await sandbox.writeFile("a", "newer\n");
  await sandbox.teardown();
  assert.match(sandbox.notices.join(), /ApplyChanges/);
  await assert.rejects(sandbox.apply({ paths: ["a"], digest: stale.digest }), { reason: "CONFLICT" });
  await assert.rejects(sandbox.apply({ paths: [] }), { field: "paths" });
  const { changes, digest } = await sandbox.diff();
  assert.equal(changes.length, 1503);
  assert.equal((await sandbox.apply({ paths: ["a"], digest })).applied, 1);
  assert.equal(host(source, "cat a b; echo mine >b"), "newer\nold\n");
  await assert.rejects(sandbox.apply({ paths: ["b"] }), { reason: "CONFLICT" });
  await sandbox.apply({ paths: ["b"], force: true });
  const isKept = async () => (await client.changeSets()).some(({ sandboxId }) => sandboxId === sandbox.id);
  assert.ok(await isKept());
  await sandbox.discard();
  assert.deepEqual([await isKept(), host(source, "cat b; ls")], [false, "new\na\nb\n"]);
});

test("commits arrive with git sync, and the notices say so", async () => {
  const source = clone();
  const sandbox = await client.launch({ workspace: { source, git: "sync" } });
  {
    await using _ = sandbox;
    await sandbox.exec("git switch -qc fix && git commit -q --allow-empty -m inside");
    assert.equal(host(source, "git log -1 --format=%s fix"), "inside\n");
  }
  assert.match(sandbox.notices.join(), /fix is new, with 1 commit/);

  await using apart = await client.launch({ workspace: { source, git: "private" } });
  await apart.exec("git commit -q --allow-empty -m apart");
  const ref = (await apart.exportGit()).repositories[0]?.refs[0]?.name;
  assert.equal(host(source, `git log -1 --format=%s ${ref}`), "apart\n");
});

test("git gets the user's credential only when asked, and pushes only where granted", async () => {
  const workspace = { source: clone(), git: "private" } as const;
  const works = async (sandbox: Sandbox, script: string) =>
    (await sandbox.exec(script, { env: { GIT_TERMINAL_PROMPT: "0" } })).exitCode === 0;
  const push = (branch: string) => `git push -q origin HEAD:refs/heads/${branch}`;

  await using granted = await client.launch({ workspace, network: { allow: [GIT_HOST], gitPush: ["agent/*"] } });
  assert.match(granted.notices.join(), /your credential stays outside/);
  assert.deepEqual([await works(granted, push("agent/a")), await works(granted, push("b"))], [true, false]);

  await using plain = await client.launch({ workspace, network: { allow: [GIT_HOST] } });
  assert.deepEqual((await plain.get()).spec?.secrets, []);
  const { policy, notices } = await plain.updatePolicy({ gitPush: ["b"] });
  assert.ok(policy?.allow.length && notices.join().includes("as you") && (await works(plain, push("b"))));
  await assert.rejects(plain.updatePolicy({ gitPush: ["b"], allow: ["not a rule"] }), { reason: "INVALID_ARGUMENT" });

  await using reader = await client.launch({ workspace, network: { mode: "allowlist" } }, { gitCredentials: true });
  await reader.updatePolicy({ allow: [GIT_HOST] });
  assert.deepEqual([await works(reader, "git fetch"), await works(reader, push("c"))], [true, false]);
  assert.equal(host(workspace.source, "git ls-remote -h origin | cut -d/ -f3-"), "agent/a\nb\nmain\n");
});

test("a volume outlasts its sandbox, and is listed, resized and removed", async () => {
  const spec = { volumes: [{ name: "cache", target: "/cache", sizeBytes: "64MiB" }] };
  await using first = await client.launch(spec);
  await first.writeFile("/cache/f", "kept");
  await first.teardown();
  await using second = await client.launch(spec);
  assert.equal(`${await second.readFile("/cache/f")}`, "kept");
  assert.deepEqual(
    (await client.volumes()).map(({ name, sandboxes }) => [name, sandboxes]),
    [["cache", [second.id]]],
  );
  await assert.rejects(client.removeVolume("cache"), { reason: "VOLUME_IN_USE" });
  await second.teardown();
  assert.equal((await client.resizeVolume("cache", "128MiB")).sizeBytes, 128n << 20n);
  await client.removeVolume("cache");
  assert.deepEqual(await client.volumes(), []);
});

test("a nested sandbox makes namespaces", async () => {
  for (const nested of [false, true]) {
    await using sandbox = await client.launch({ nested });
    assert.equal((await sandbox.exec("unshare -Ur id -u")).stdout, nested ? "0\n" : "");
  }
});

test("a command runs as another user of the image", async () => {
  await using sandbox = await client.launch({ image: { source: process.env.IMAGE, root: true } });
  const idOf = async (user: string) => (await sandbox.exec(["/bin/busybox", "id", "-u"], { user })).stdout;
  assert.deepEqual([await idOf(""), await idOf("app")], ["0\n", "70\n"]);
});
