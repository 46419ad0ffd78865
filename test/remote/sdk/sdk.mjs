// The version of E2B's SDK that is under test, and what the test files share.

import { setTimeout as sleep } from "node:timers/promises";

export const e2b = await import(process.env.E2B_PACKAGE);

/** Whether it is the newest version, which has options that the old one lacks. */
export const newest = process.env.E2B_PACKAGE === "e2b";

/** Creates a sandbox that is killed when the test t ends. */
export async function create(t, options = {}) {
  const sandbox = await e2b.Sandbox.create(options);
  t.after(() => sandbox.kill());
  return sandbox;
}

/** Waits until condition returns something true, and returns that. */
export async function eventually(what, condition) {
  for (const deadline = Date.now() + 60_000; Date.now() < deadline; await sleep(50)) {
    const value = await condition();
    if (value) return value;
  }
  throw new Error(`still waiting until ${what}`);
}

/** Makes a Connect call to a sandbox as the SDK would, for what it has no method for. */
export function rpc(sandbox, method, body, headers = {}) {
  return fetch(`${process.env.E2B_SANDBOX_URL}/${method}`, {
    method: "POST",
    body: Buffer.isBuffer(body) ? body : JSON.stringify(body),
    headers: { "Content-Type": "application/json", "E2b-Sandbox-Id": sandbox.sandboxId, "X-Access-Token": sandbox.envdAccessToken, ...headers },
  });
}
