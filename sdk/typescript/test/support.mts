import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import type { Command, Sandbox } from "cordon-sdk";

export const callApi = async (sandbox: Sandbox) =>
  (await sandbox.exec('curl -sS -H "Authorization: Bearer $API_TOKEN" https://api.example/')).stdout;

export async function eventually(what: string, holds: () => Promise<boolean> | boolean): Promise<void> {
  for (const deadline = Date.now() + 60_000; !(await holds()); await sleep(10)) {
    assert.ok(Date.now() < deadline, `gave up waiting for ${what}`);
  }
}

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

/** Returns a command's output up to the piece that completes text. */
export async function readUntil(command: Command, text: string): Promise<string> {
  let seen = "";
  for await (const { data } of command) {
    seen += data;
    if (seen.includes(text)) return seen;
  }
  assert.fail(`no ${JSON.stringify(text)} in ${JSON.stringify(seen)}`);
}
