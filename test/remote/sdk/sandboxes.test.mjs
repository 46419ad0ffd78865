import assert from "node:assert/strict";
import { test } from "node:test";
import { create, e2b } from "./sdk.mjs";

const { Sandbox } = e2b;

test("a sandbox is described as it was made, until it is killed", async (t) => {
  const metadata = { "user name": "Zoë & 100% a=b+c", long: "x".repeat(4000), empty: "" };
  const sandbox = await create(t, { metadata, timeoutMs: 120_000 });
  const info = await sandbox.getInfo();
  assert.deepEqual(info.metadata, metadata);
  assert.equal(info.state, "running");
  assert.equal(info.name, "base");
  assert.ok(Math.abs(info.endAt - info.startedAt - 120_000) < 10_000);
  assert.equal(await sandbox.kill(), true);
  assert.equal(await sandbox.kill(), false);
  await assert.rejects(sandbox.getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.connect(sandbox.sandboxId), e2b.SandboxNotFoundError);
});
