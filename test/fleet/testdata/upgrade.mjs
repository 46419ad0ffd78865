// A sandbox in the VM outlives upgrades of the chart.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { keepDoing, please, readAll } from "./fleet.mjs";
import { e2b } from "./sdk.mjs";

const slow = { requestTimeoutMs: 600_000, timeoutMs: 3_600_000 };
const sandbox = await e2b.Sandbox.create({ ...slow, network: { allowOut: ["a.test"] } });
const run = async (script, box = sandbox) => (await box.commands.run(script, slow)).stdout;
assert.match(await run("whoami; wget -qO- http://a.test/"), /^user\na.test \//);
assert.match(await run("dmesg"), /gVisor/);
await assert.rejects(run("wget -qO- http://b.test/"), e2b.CommandExitError);
await sandbox.files.write("says", "saved");
const { snapshotId } = await sandbox.createSnapshot();
const waiting = await sandbox.commands.run("read -r word; echo got $word", { ...slow, background: true, stdin: true });
await waiting.disconnect();

const failures = [];
const stop = keepDoing(async (n) => {
  await run(`echo ${n}`).then((output) => assert.equal(output, `${n}\n`), (error) => failures.push(error.message));
  await sleep(200);
});
await please("add a key");
await please("upgrade");
await please("upgrade to a bad config");
console.log(`${await stop()} commands during the upgrades, of which ${failures.length} failed`, new Set(failures));
for (const message of failures) assert.match(message, /supervisor does not answer/);

const again = await sandbox.commands.connect(waiting.pid, slow);
await sandbox.commands.sendStdin(waiting.pid, "through\n");
assert.equal((await again.wait()).stdout, "got through\n");
assert.match(await run("wget -qO- http://a.test/"), /^a.test \//);
assert.deepEqual((await readAll(e2b.Sandbox.list())).map(({ sandboxId }) => sandboxId), [sandbox.sandboxId]);
const copy = await e2b.Sandbox.create(snapshotId, slow);
assert.equal(await run("cat says", copy), "saved");
await copy.kill();

await please("replace the supervisor's Pod");
assert.equal((await sandbox.getInfo()).state, "paused");
assert.equal(await run("cat says", await e2b.Sandbox.connect(sandbox.sandboxId, slow)), "saved");
process.exit();
