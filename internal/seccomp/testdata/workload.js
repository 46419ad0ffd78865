const assert = require("node:assert");
const { execSync } = require("node:child_process");
const { once } = require("node:events");
const fs = require("node:fs/promises");
const http = require("node:http");
const os = require("node:os");
const { Worker } = require("node:worker_threads");

async function main() {
  assert(os.networkInterfaces().lo);
  assert.deepEqual(await once(new Worker("", { eval: true }), "exit"), [0]);
  await fs.writeFile("a", execSync("echo ok"));
  await fs.copyFile("a", "b");
  const server = http.createServer(async (_, res) => res.end(await fs.readFile("b")));
  await once(server.listen(0, "127.0.0.1"), "listening");
  const reply = await fetch(`http://127.0.0.1:${server.address().port}/`);
  process.stdout.write(await reply.text());
  server.close();
  server.closeAllConnections();
}

main();
