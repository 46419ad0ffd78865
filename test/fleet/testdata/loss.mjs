// Under load, b is killed and c is cut off. The client calls a.

import assert from "node:assert/strict";
import { createOn, keepDoing, nodeOf, please, readAll } from "./fleet.mjs";
import { e2b, eventually } from "./sdk.mjs";

const { Sandbox } = e2b;
const [a, b, c] = [await createOn("a"), await createOn("b"), await createOn("c")];
await b.files.write("saved", "on b");
const { snapshotId } = await b.createSnapshot();
const echo = async (sandbox, n) => assert.equal((await sandbox.commands.run(`echo ${n}`)).stdout, `${n}\n`);
const ids = (sandboxes) => sandboxes.map((sandbox) => sandbox.sandboxId);

/** Checks that an error names the node, and does not say that the sandbox is gone. */
const lost = (node) => (error) => {
  assert.match(error.message, new RegExp(`the node ${node} cannot be reached`));
  assert.doesNotMatch(`${error.name} ${error.message}`, /not ?found|not ?running/i);
  return true;
};

const unharmed = [
  keepDoing((n) => echo(a, n)),
  keepDoing(async (n) => {
    const made = await Sandbox.create(n % 2 ? { idempotencyKey: `load-${n}` } : {});
    // One that went to a node just before its loss is lost with it.
    if (nodeOf(made.sandboxId) === "a") await echo(made, n).then(() => made.kill());
    else await made.kill({ retries: 0 }).catch(lost(nodeOf(made.sandboxId)));
  }),
];
const harmed = {};
for (const [node, sandbox] of Object.entries({ b, c })) {
  const quiet = await sandbox.commands.run("sleep 600", { background: true, timeoutMs: 0 });
  const busy = (async () => {
    for (let n = 0; n < 5000; n++) await echo(sandbox, n);
  })();
  const failures = [quiet.wait(), busy].map((work) => work.then(assert.fail, (error) => ({ error, at: performance.now() })));
  harmed[node] = { sandbox, pid: quiet.pid, failures };
}

await please("kill b and cut c off");
const broken = performance.now();
for (const [node, { sandbox, failures }] of Object.entries(harmed)) {
  const [quiet, busy] = await Promise.all(failures);
  // The busy one may have been cut within a message, which leaves no way to say why.
  lost(node)(quiet.error);
  for (const { error, at } of [quiet, busy]) {
    console.log(`${node}: after ${Math.max(0, Math.round(at - broken))} ms, ${error.name}: ${error.message}`);
    assert.doesNotMatch(`${error.name} ${error.message}`, /not ?found|not ?running/i);
  }
  await assert.rejects(sandbox.commands.run("true"), lost(node));
  await assert.rejects(sandbox.files.read("/etc/passwd"), lost(node));
  await assert.rejects(sandbox.files.list("/"), lost(node));
  await assert.rejects(sandbox.isRunning(), lost(node));
  await assert.rejects(Sandbox.connect(sandbox.sandboxId, { retries: 0 }), lost(node));
  await assert.rejects(Sandbox.kill(sandbox.sandboxId, { retries: 0 }), lost(node));
}
assert.equal(await (await Sandbox.create(snapshotId)).files.read("saved"), "on b");
const listed = [];
await assert.rejects(readAll(Sandbox.list(), listed), /the list is incomplete: no answer from the node b, c/);
assert.ok(ids(listed).includes(a.sandboxId));

await please("connect c again, and delete the node b");
await eventually("c is back", () => c.isRunning().catch(() => false));
assert.ok((await c.commands.list()).some(({ pid }) => pid === harmed.c.pid));
const whole = await eventually("the list is whole", () => readAll(Sandbox.list({ retries: 0 })).catch(() => false));
assert.deepEqual(ids([a, b, c]).map((id) => ids(whole).includes(id)), [true, false, true]);
await assert.rejects(b.getInfo({ retries: 0 }), /a node that is not in the fleet now/);

await please("stop the API server");
await echo(await createOn("c"), 1);
for (const stop of unharmed) {
  const count = await stop();
  console.log(`${count} rounds on a, and none failed`);
  assert.ok(count > 0);
}
process.exit();
