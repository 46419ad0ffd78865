import assert from "node:assert/strict";
import { test } from "node:test";
import { ALL_TRAFFIC } from "e2b";
import { create, e2b } from "./sdk.mjs";

const hosts = ["a.test", "c.test", "x.wild.test", "192.0.2.11", "mirror.test", "10.77.0.10"];

/** Returns those of the test world's hosts that a sandbox can reach. */
async function reached(sandbox) {
  const script = `for host in ${hosts.join(" ")}; do curl -sfm 20 -o /dev/null http://$host/ && echo $host; done; true`;
  return (await sandbox.commands.run(script)).stdout.split("\n").filter(Boolean);
}

const cases = [
  ["every public host by default", {}, ["a.test", "c.test", "x.wild.test", "192.0.2.11"]],
  ["nothing without internet access", { allowInternetAccess: false }, []],
  ["nothing when all is denied", { denyOut: [ALL_TRAFFIC] }, []],
  ["nothing with an empty list", { allowOut: [] }, []],
  ["the allowed names", { allowOut: ["a.test", "*.wild.test"], denyOut: [ALL_TRAFFIC] }, ["a.test", "x.wild.test"]],
  ["only an allow list", { allowOut: ["c.test"] }, ["c.test"]],
  ["an address allowed in a denied range", { allowOut: ["192.0.2.11"], denyOut: ["192.0.2.0/24"] }, ["192.0.2.11"]],
  ["all but a denied address, by any name", { denyOut: ["192.0.2.11"] }, ["a.test", "x.wild.test"]],
];

test("the lists decide what a new sandbox reaches", async (t) => {
  for (const [name, { allowInternetAccess, ...network }, expected] of cases) {
    const sandbox = await create(t, { allowInternetAccess, network });
    assert.deepEqual(await reached(sandbox), expected, name);
    await sandbox.kill();
  }
});

test("an update replaces them, and outlasts a pause and a fork", async (t) => {
  const sandbox = await create(t, { allowInternetAccess: false });
  await sandbox.updateNetwork({ denyOut: ["b.test"] });
  assert.deepEqual(await reached(sandbox), [], "an update that says nothing of the internet leaves it closed");
  for (const [name, update, expected] of cases) {
    await sandbox.updateNetwork({ allowInternetAccess: true, ...update });
    assert.deepEqual(await reached(sandbox), expected, name);
    const { network } = await sandbox.getInfo();
    assert.deepEqual([network.allowOut, network.denyOut], [update.allowOut, update.denyOut], name);
  }
  await sandbox.pause({ keepMemory: false });
  await sandbox.connect();
  const [fork] = await sandbox.fork();
  t.after(() => fork.kill());
  assert.deepEqual(await reached(sandbox), cases.at(-1)[2]);
  assert.deepEqual(await reached(fork), cases.at(-1)[2]);
});

test("no list can name a private address or the host, and a refused update changes nothing", async (t) => {
  const sandbox = await create(t, { network: { allowOut: ["a.test"] } });
  for (const entry of ["10.77.0.10", "10.77.0.0/16", "localhost:3000"]) {
    await assert.rejects(e2b.Sandbox.create({ network: { allowOut: [entry] } }), /403: network.allowOut/, entry);
    await assert.rejects(sandbox.updateNetwork({ allowOut: ["c.test", entry] }), /403: network.allowOut/, entry);
  }
  assert.deepEqual(await reached(sandbox), ["a.test"]);
  await sandbox.updateNetwork({ allowOut: ["mirror.test", "c.test"] });
  assert.deepEqual(await reached(sandbox), ["c.test"]);
});

test("a header rule adds its value outside the sandbox, and allows nothing", async (t) => {
  const rulesWith = (token) => ({
    "headers.wild.test": [{ transform: { headers: { Authorization: `Bearer ${token}`, "X-Team": "blue" } } }],
  });
  const sandbox = await create(t, { network: { rules: rulesWith("first-token-0123456789") } });
  const ask = async () => (await sandbox.commands.run("curl -s https://headers.wild.test/ || echo refused")).stdout;
  assert.equal(await ask(), "first token, team blue\n");
  const search = "env | cat - /proc/*/environ /etc/environment 2>/dev/null | grep -ac first-token; true";
  assert.equal((await sandbox.commands.run(search.replace("first-", "first[-]"), { user: "root" })).stdout, "0\n");
  await sandbox.updateNetwork({ rules: rulesWith("second-token-0123456789") });
  await sandbox.pause({ keepMemory: false });
  await sandbox.connect();
  assert.equal(await ask(), "second token, team blue\n");
  await sandbox.updateNetwork({ rules: rulesWith("first-token-0123456789"), denyOut: [ALL_TRAFFIC] });
  assert.equal(await ask(), "refused\n");
  await sandbox.updateNetwork({ rules: rulesWith("first-token-0123456789"), allowOut: ({ rules }) => [...rules.keys()] });
  assert.equal(await ask(), "first token, team blue\n");
});
