// What the fleet's scripts share.

import { once } from "node:events";
import { e2b } from "./sdk.mjs";

/** The options that make the SDK call one node. Without them it calls a. */
export const via = (node) => ({ apiUrl: process.env[`NODE_${node}`], sandboxUrl: process.env[`NODE_${node}`] });

/** The name of the node that made an id. */
export const nodeOf = (id) => ["a", "b", "c"].find((node) => id.endsWith(process.env[`TAG_${node}`]));

/** Makes a sandbox on a node, and returns it as a client of a has it. */
export async function createOn(node, options = {}) {
  const { sandboxId } = await e2b.Sandbox.create({ ...options, ...via(node) });
  return e2b.Sandbox.connect(sandboxId);
}

/** Adds every page of a list to found. */
export async function readAll(paginator, found = []) {
  while (paginator.hasNext) found.push(...(await paginator.nextItems()));
  return found;
}

/** Has the Go test do something. */
export async function please(request) {
  console.log(`please ${request}`);
  await once(process.stdin.resume(), "data");
  process.stdin.pause();
}

/** Calls work again and again, at most limit times. The result stops that, and gives the count or the first failure. */
export function keepDoing(work, limit = 5000) {
  let [count, stopped] = [0, false];
  const done = (async () => {
    for (; !stopped && count < limit; count++) await work(count);
  })();
  done.catch(() => {});
  return async () => {
    stopped = true;
    await done;
    return count;
  };
}
