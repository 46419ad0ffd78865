// The OpenAI Agents SDK, with its own client for E2B. The model at OPENAI_BASE_URL runs what follows "run:" in
// the prompt, and answers with what that printed between << and >>.

import assert from "node:assert/strict";
import { test } from "node:test";
import { run, setTracingDisabled } from "@openai/agents";
import { Manifest, SandboxAgent } from "@openai/agents/sandbox";
import { E2BSandboxClient } from "@openai/agents-extensions/sandbox/e2b";
import { e2b } from "./sdk.mjs";

setTracingDisabled(true);

const manifest = () =>
  new Manifest({ entries: { "data/numbers.txt": { type: "file", content: "20\n22\n" } }, environment: { UNIT: "apples" } });

async function ask(script, sandbox) {
  const agent = new SandboxAgent({ name: "helper", model: "gpt-5", instructions: "Use the shell.", defaultManifest: manifest() });
  return (await run(agent, `run:${Buffer.from(script).toString("hex")}`, { sandbox })).finalOutput;
}

const states = async () => (await e2b.Sandbox.list().nextItems()).map((sandbox) => sandbox.state);

test("an agent works on its manifest's files, and its sandbox ends with the run", async () => {
  const sum = `python3 -c 'print(sum(map(int, open("data/numbers.txt"))))' >sum; echo "<<$(whoami) in $PWD has $(cat sum) $UNIT>>"`;
  assert.equal(await ask(sum, { client: new E2BSandboxClient() }), "user in /workspace has 42 apples");
  assert.deepEqual(await states(), []);
});

for (const workspacePersistence of ["tar", "snapshot"]) {
  test(`a workspace moves to another session as a ${workspacePersistence}`, async (t) => {
    const client = new E2BSandboxClient({ workspacePersistence });
    const [first, second] = [await client.create(manifest()), await client.create(manifest())];
    t.after(() => Promise.all([first.close(), second.close()]));
    assert.equal(await ask("echo kept >note; echo '<<done>>'", { session: first }), "done");
    await second.hydrateWorkspace(await first.persistWorkspace());
    assert.equal(await ask('echo "<<$(cat note) $UNIT>>"; echo more >>note', { session: second }), "kept apples");
  });
}

test("a session pauses, resumes from its stored state, and has a terminal and a file editor", async (t) => {
  const client = new E2BSandboxClient({ pauseOnExit: true });
  const first = await client.create(manifest());
  await first.createEditor().createFile({ type: "create_file", path: "made.txt", diff: "+edited\n" });
  const stored = JSON.stringify(await client.serializeSessionState(first.state));
  await first.close();
  assert.deepEqual(await states(), ["paused"]);

  const session = await client.resume(await client.deserializeSessionState(JSON.parse(stored)));
  t.after(() => session.delete());
  assert.equal(session.state.sandboxId, first.state.sandboxId);
  let output = await session.execCommand({ cmd: "read word; echo $word $(cat made.txt) on $(tty)", tty: true, yieldTimeMs: 250 });
  const sessionId = Number(output.match(/session ID (\d+)/)[1]);
  for (let chars = "typed\n", tries = 0; !output.includes("typed edited on /dev/pts/"); chars = "", tries++) {
    assert.ok(tries < 60, output);
    output += await session.writeStdin({ sessionId, chars, yieldTimeMs: 250 });
  }
});
