// Times calls for a sandbox on b, sent to b and to c in a shuffled order. Both serve TLS.

import { via } from "./fleet.mjs";
import { e2b } from "./sdk.mjs";

const own = await e2b.Sandbox.create({ ...via("b"), timeoutMs: 600_000 });
const routes = [own, await e2b.Sandbox.connect(own.sandboxId, via("c"))];
const large = new Uint8Array(32 << 20).buffer;
const median = (times) => times.sort((a, b) => a - b)[times.length >> 1];

console.log("call                  rounds   own node   another   difference (medians, ms)");
for (const [name, rounds, call] of [
  ["files.exists", 1000, (s) => s.files.exists("/etc")],
  ["commands.run", 1000, (s) => s.commands.run("true")],
  ["getInfo", 300, (s) => s.getInfo()],
  ["files.write, 32 MiB", 15, (s) => s.files.write("large", large)],
  ["files.read, 32 MiB", 15, (s) => s.files.read("large", { format: "bytes" })],
]) {
  const times = [[], []];
  for (let round = 0; round < rounds; round++) {
    for (const i of Math.random() < 0.5 ? [0, 1] : [1, 0]) {
      const began = performance.now();
      await call(routes[i]);
      times[i].push(performance.now() - began);
    }
  }
  const [direct, passed] = times.map(median);
  console.log(name.padEnd(20), `${rounds}`.padStart(7), ...[direct, passed, passed - direct].map((ms) => ms.toFixed(2).padStart(10)));
}
process.exit();
