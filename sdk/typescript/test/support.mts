import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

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
