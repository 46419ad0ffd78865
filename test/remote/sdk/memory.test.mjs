import assert from "node:assert/strict";
import { test } from "node:test";
import { create, e2b, eventually } from "./sdk.mjs";

const server = `
import http.server, itertools
count = itertools.count(1)
class Counter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % next(count))
http.server.HTTPServer(("127.0.0.1", 8000), Counter).serve_forever()
`;

/** Returns the next number of the sandbox's server, or "none". */
const next = async (sandbox) => (await sandbox.commands.run("curl -s 127.0.0.1:8000 || printf none")).stdout;

async function counting(t, options) {
  const sandbox = await create(t, options);
  await sandbox.files.write("server.py", server);
  await (await sandbox.commands.run("python3 server.py", { background: true, timeoutMs: 0 })).disconnect();
  await eventually("the server answers", async () => (await next(sandbox)) === "1");
  return sandbox;
}

test("a pause, a fork and a snapshot carry the processes", async (t) => {
  const sandbox = await counting(t);
  const waiting = await sandbox.commands.run("read -r", { background: true, stdin: true, timeoutMs: 0 });
  const cut = assert.rejects(waiting.wait(), /paused/);
  await sandbox.pause();
  await cut;
  await sandbox.connect();
  await sandbox.commands.kill(waiting.pid);
  assert.equal(await next(sandbox), "2");
  const [fork] = await sandbox.fork();
  t.after(() => fork.kill());
  assert.deepEqual([await next(fork), await next(fork), await next(sandbox)], ["3", "4", "3"]);
  assert.equal((await fork.commands.list()).length, 1);
  const full = await sandbox.createSnapshot({ mode: "full" });
  assert.equal(await next(await create(t, { template: full.snapshotId })), "4");
  const files = await sandbox.createSnapshot({ mode: "filesystem" });
  assert.equal(await next(await create(t, { template: files.snapshotId })), "none");

  await sandbox.pause();
  await sandbox.connect({ onResume: "reboot" });
  await fork.pause({ mode: "filesystem" });
  await fork.connect();
  assert.deepEqual([await next(sandbox), await next(fork), await fork.files.read("server.py")], ["none", "none", server]);

  const volumeMounts = { "/data": await e2b.Volume.create("data") };
  await assert.rejects(e2b.Sandbox.create(full.snapshotId, { volumeMounts }), /422: .*fromTemplate/);
  await e2b.Template.build(e2b.Template().fromTemplate(full.snapshotId), "cold");
  assert.equal(await (await create(t, { template: "cold", volumeMounts })).files.read("server.py"), server);
});

test("a timeout saves the processes, and a request resumes them", async (t) => {
  const sandbox = await counting(t, { lifecycle: { onTimeout: "pause", autoResume: true } });
  await sandbox.setTimeout(1000);
  await eventually("it has paused", async () => (await sandbox.getInfo()).state === "paused");
  assert.equal(await next(sandbox), "2");
});
