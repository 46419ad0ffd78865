// These run in the test world, with the official client: see test/sdk.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { test } from "node:test";
import { Client, type ClientOptions } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { eventually } from "./support.mjs";

type Answer = "accept" | "decline" | "cancel";
const supctl = (...args: string[]) => execFileSync("supctl", args, { encoding: "utf8" }).trim();

/** Starts a server. With answers the client has elicitation, and gives them in turn. */
async function connect(args: string[], answers?: Answer[], options: ClientOptions = {}, command = "supctl") {
  const asked: string[] = [];
  const client = new Client(
    { name: "test", version: "1" },
    { ...options, capabilities: answers && { elicitation: {} } },
  );
  if (answers) {
    client.setRequestHandler("elicitation/create", async ({ params }) => {
      asked.push(params.message);
      return { action: answers.shift() ?? "cancel" };
    });
  }
  const env = process.env as Record<string, string>;
  await client.connect(new StdioClientTransport({ command, args, env, stderr: "ignore" }));
  const call = async (name: string, input: Record<string, unknown> = {}, signal?: AbortSignal) => {
    const { content, isError } = await client.callTool({ name, arguments: input }, { signal });
    const parts = content.map((part) => (part.type === "text" ? part.text : part.type));
    return { parts, text: parts.join("\n"), failed: isError ?? false };
  };
  return {
    client,
    asked,
    call,
    sh: (script: string) => call("exec", { command: script }),
    async [Symbol.asyncDispose]() {
      await client.close();
      await eventually("the sandbox to end", () => supctl("ls", "-q") === "");
    },
  };
}

const open = (...flags: string[]) => connect(["mcp", "--gate", "allow-shell", ...flags]);
const scratch = () => mkdtempSync(resolve("workspace"));

test("the page's configuration gives the page's result, and its remedy works", async () => {
  const { command, args } = JSON.parse(readFileSync(".mcp.json", "utf8")).mcpServers.cordon;
  await using server = await connect(args, ["accept", "accept"], {}, command);
  const id = supctl("ls", "-q");
  const refused = await server.sh("curl -s http://example.net/");
  assert.equal(`${refused.text}\n`, process.env.PAGE_RESULT?.replace(" ID ", ` ${id} `));
  assert.ok(refused.failed);
  supctl("allow", id, "example.net");
  assert.match((await server.sh("curl -s http://example.net/")).text, /example.net \/ via/);
  const configuration = readFileSync(".mcp.json", "utf8");
  assert.match((await server.call("write_file", { path: ".mcp.json", content: "{}" })).text, /have not read it/);
  await server.call("read_file", { path: ".mcp.json" });
  for (const path of [".mcp.json", "other.json"]) {
    assert.ok(!(await server.call("write_file", { path, content: "{}" })).failed);
    assert.match((await server.call("read_file", { path })).text, /^\{\}/);
  }
  assert.equal(readFileSync(".mcp.json", "utf8"), configuration);
  assert.equal(readFileSync("other.json", "utf8"), "{}");
});

test("exec gives the code and both streams, and bounds time and output", async () => {
  await using server = await open("--timeout", "1h");
  const command = '[[ $PWD == /tmp ]] && cat; echo "$0" >&2; exit 3';
  const result = await server.call("exec", { command, cwd: "/tmp", stdin: "in" });
  assert.deepEqual([result.parts, result.failed], [["exit code 3", "stdout:\nin", "stderr:\nbash\n"], true]);
  assert.match((await server.call("exec", { command: "sleep 600", timeout_seconds: 0.1 })).text, /^exit code 124/);
  const long = await server.sh("seq 200000");
  assert.match(long.text, /stdout:\n1\n2\n.*\[1256127 bytes left out\].*\n200000\n$/s);
  assert.ok(!long.failed && long.text.length < 33 << 10);
});

test("the model cannot raise the timeout, and cancelling a call kills its command", async () => {
  {
    await using server = await open("--timeout", "100ms");
    assert.match((await server.call("exec", { command: "sleep 600", timeout_seconds: 1e18 })).text, /^exit code 124/);
  }
  await using server = await open();
  const sleeping = async () => !(await server.sh("grep -qx sleep /proc/*/comm")).failed;
  const abort = new AbortController();
  const cancelled = assert.rejects(server.call("exec", { command: "sleep 600" }, abort.signal));
  await eventually("the command to start", sleeping);
  abort.abort();
  await cancelled;
  await eventually("the command to end", async () => !(await sleeping()));
});

test("the file tools see the sandbox and not the host", async () => {
  const [workspace, outside] = [scratch(), `${scratch()}/secret`];
  writeFileSync(outside, "secret");
  await using server = await open("--workspace", workspace);
  const content = `x${"é".repeat(40_000)}`;
  await server.call("write_file", { path: "a/long", content });
  assert.equal(readFileSync(`${workspace}/a/long`, "utf8"), content);
  const [start, note] = (await server.call("read_file", { path: "a/long" })).parts;
  const offset = Number(note?.match(/offset (\d+)/)?.[1]);
  assert.equal(start + (await server.call("read_file", { path: "a/long", offset })).text, content);

  await server.sh(`ln -s ${outside} link; printf '\\377' >$'odd\\nname'`);
  const top = `link -> ${outside}\n"odd\\nname" (1 bytes)`;
  assert.equal((await server.call("list_files")).text, `a/\n${top}`);
  assert.equal((await server.call("list_files", { recursive: true })).text, `a/\na/long (80001 bytes)\n${top}`);
  assert.match((await server.call("read_file", { path: "odd\nname" })).text, /not UTF-8/);
  for (const path of [outside, "link"]) assert.match((await server.call("read_file", { path })).text, /no such file/);
  assert.ok((await server.call("list_files", { path: "missing" })).failed);
  assert.ok((await server.call("read_file")).failed);
});

test("the report shows rules, traffic and refusals, and nothing the model does widens them", async () => {
  const workspace = scratch();
  const spec = "network: {allow: [a.test]}\n";
  writeFileSync(`${workspace}/sandbox.yaml`, spec);
  await using server = await open("-f", `${workspace}/sandbox.yaml`, "--workspace", workspace);
  assert.ok(!(await server.sh("curl -s http://a.test/")).failed);
  assert.match((await server.call("exec", { command: "true", allow: ["b.test"] })).text, /additional properties/);
  assert.match((await server.sh("echo 'network: {mode: public}' >sandbox.yaml; cat sandbox.yaml")).text, /public/);
  assert.equal(readFileSync(`${workspace}/sandbox.yaml`, "utf8"), spec);
  assert.match((await server.sh("curl -s http://b.test/")).text, /refused b.test: no rule allows it/);
  const report = (await server.call("network_report")).text;
  assert.match(report, /^allowed: a.test\n.*traffic: a.test \([1-9].*refused b.test/s);
});

test("with no network, a refusal says what the next session needs", async () => {
  await using server = await open();
  assert.match((await server.call("network_report")).text, /^allowed: none/);
  assert.match((await server.sh("curl -s http://a.test/")).text, /to allow, add: --allow a.test/);
});

for (const [era, mode] of [
  ["legacy", "legacy"],
  ["modern", { pin: "2026-07-28" }],
] as const) {
  const options = { versionNegotiation: { mode } };

  test(`a command runs only if the user accepts it (${era} protocol)`, async () => {
    await using server = await connect(["mcp"], ["decline", "cancel", "accept"], options);
    assert.equal(server.client.getProtocolEra(), era);
    assert.match((await server.sh("touch declined")).text, /did not approve/);
    assert.match((await server.sh("touch cancelled")).text, /did not approve/);
    assert.ok(!(await server.sh("touch accepted && true # \u202e")).failed);
    assert.equal((await server.call("list_files")).text, "accepted (0 bytes)");
    assert.equal(server.asked.length, 3);
    assert.ok(server.asked[2]?.includes('"touch accepted && true # \\u202e"'), server.asked[2]);
  });

  test(`review fails closed with a client that cannot ask (${era} protocol)`, async () => {
    await using server = await connect(["mcp"], undefined, options);
    const result = await server.sh("touch ran");
    assert.ok(result.failed);
    assert.match(result.text, /cannot ask the user.*--tool exec=allow/);
    assert.equal((await server.call("list_files")).text, "The directory is empty.");
  });
}

test("a destructive command is denied without a question, and a harmless twin runs", async () => {
  const workspace = scratch();
  await using server = await connect(["mcp", "--workspace", `${workspace}:/src`, "--tool", "exec=allow"], []);
  await server.sh("mkdir build keep");
  assert.equal((await server.sh("rm -rf /src/*")).text, "denied: the command deletes the whole workspace");
  assert.ok(!(await server.sh("rm -rf /src/build")).failed);
  assert.deepEqual(
    [existsSync(`${workspace}/keep`), existsSync(`${workspace}/build`), server.asked],
    [true, false, []],
  );
});

test("each tool can be allowed, asked for, denied or hidden", async () => {
  const settings = ["exec=allow", "write_file=ask", "read_file=deny", "network_report=hidden"];
  await using server = await connect(["mcp", ...settings.flatMap((setting) => ["--tool", setting])], ["accept"]);
  const { tools } = await server.client.listTools();
  assert.deepEqual(tools.map(({ name }) => name).sort(), ["exec", "list_files", "read_file", "write_file"]);
  await server.call("write_file", { path: "f", content: "written" });
  assert.match((await server.sh("cat f")).text, /written/);
  assert.match((await server.call("read_file", { path: "f" })).text, /^denied/);
  await assert.rejects(server.call("network_report"), /unknown tool/);
  assert.equal(server.asked.length, 1);
});
