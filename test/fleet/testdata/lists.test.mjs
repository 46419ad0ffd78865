import assert from "node:assert/strict";
import { test } from "node:test";
import { nodeOf, readAll, via } from "./fleet.mjs";
import { create, e2b } from "./sdk.mjs";

test("every node lists every node's sandboxes, in pages and in order", async (t) => {
  const [made, metadata] = [[], { test: "lists" }];
  for (const node of "abccba") {
    made.unshift((await create(t, { metadata, ...via(node) })).sandboxId);
    assert.equal(nodeOf(made[0]), node);
  }
  for (const [node, limit] of Object.entries({ a: 1, b: 4, c: 100 })) {
    const listed = await readAll(e2b.Sandbox.list({ query: { metadata }, limit, ...via(node) }));
    assert.deepEqual(listed.map((sandbox) => sandbox.sandboxId), made);
  }
});
