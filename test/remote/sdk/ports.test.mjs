import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { create, eventually, newest } from "./sdk.mjs";

const url = new URL(process.env.E2B_SANDBOX_URL);
const open = (headers, options) => http.request({ host: url.hostname, port: url.port, headers, agent: false, ...options });
const byHeader = (sandbox, port = 8000) => ({ "E2b-Sandbox-Id": sandbox.sandboxId, "E2b-Sandbox-Port": `${port}` });
const token = (sandbox) => ({ "E2b-Traffic-Access-Token": sandbox.trafficAccessToken });

async function get(headers, path = "/") {
  const [response] = await once(open(headers, { path }).end(), "response");
  return { status: response.statusCode, body: JSON.parse(await text(response)) };
}

async function serve(sandbox, args = "8000") {
  await sandbox.files.write("server.py", readFileSync("server.py", "utf8"));
  const server = await sandbox.commands.run(`python3 server.py ${args}`, { background: true, timeoutMs: 0 });
  await eventually("the server listens", () => server.stdout === "ready\n");
  return sandbox;
}

test("a port is closed without one of its sandbox's tokens, which the server never sees", async (t) => {
  const [sandbox, other] = [await serve(await create(t)), await create(t)];
  const secrets = { ...token(sandbox), "X-Access-Token": sandbox.envdAccessToken, "X-Api-Key": process.env.E2B_API_KEY };
  for (const address of [byHeader(sandbox), { Host: sandbox.getHost(8000) }]) {
    const { status, body } = await get({ ...address, ...secrets, Authorization: "Bearer the-app's" }, "/sandboxes/../a%2Fb?q=1;2");
    assert.deepEqual([status, body.path, body.authorization, body.host], [200, "/sandboxes/../a%2Fb?q=1;2", "Bearer the-app's", address.Host ?? "localhost:8000"]);
    assert.deepEqual(Object.values(body).filter((value) => Object.values(secrets).includes(value)), []);
    assert.equal((await get({ ...address, ...token(sandbox) })).status, 200);
    assert.equal((await get({ ...address, "X-Access-Token": sandbox.envdAccessToken })).status, 200);
    const unknown = byHeader({ sandboxId: "0123456789abcdef" });
    for (const [wrong, status] of [[{}, 403], [{ "X-Api-Key": process.env.E2B_API_KEY }, 403], [token(other), 502]]) {
      const refusal = await get({ ...address, ...wrong });
      assert.equal(refusal.status, status);
      assert.deepEqual(refusal, await get({ ...unknown, ...wrong }));
    }
  }
  const closed = await get({ ...byHeader(sandbox, 8001), ...token(sandbox) });
  assert.deepEqual([closed.status, /port is not open/.test(closed.body.message)], [502, true]);
  assert.equal((await get({ ...byHeader(sandbox, 65536), ...token(sandbox) })).status, 400);
  await sandbox.pause();
  assert.match((await get({ ...byHeader(sandbox), ...token(sandbox) })).body.message, /paused/);
});

test("a public port needs no token, but its sandbox's commands and files still do", async (t) => {
  const network = { allowPublicTraffic: true, maskRequestHost: "app.test:${PORT}" };
  const sandbox = await serve(await create(t, { network, lifecycle: { onTimeout: "pause", autoResume: true } }));
  await sandbox.pause();
  const { body } = await get({ Host: sandbox.getHost(8000), "X-Api-Key": "the-app's" });
  assert.deepEqual([body.host, body["x-forwarded-host"], body["x-api-key"]], ["app.test:8000", sandbox.getHost(8000), "the-app's"]);
  assert.equal((await get({ Host: sandbox.getHost(49983) }, "/files?path=/etc/passwd")).status, 401);
});

test("bodies stream both ways at once, and a WebSocket works", async (t) => {
  const sandbox = await serve(await create(t));
  const headers = { ...byHeader(sandbox), ...token(sandbox) };
  const request = open(headers, { method: "POST" });
  request.write("first");
  const [response] = await once(request, "response");
  assert.equal(`${await once(response, "data")}`, "first");
  request.end("second");
  assert.equal(await text(response), "second");

  const socket = new WebSocket(`ws://${url.host}/`, { headers });
  await once(socket, "open");
  socket.send("hello");
  assert.equal((await once(socket, "message"))[0].data, "hello");
  await once(new WebSocket(`ws://${url.host}/`, { headers: byHeader(sandbox) }), "error");
});

test("a port in httpsPorts is spoken to in TLS", { skip: !newest }, async (t) => {
  const sandbox = await create(t, { network: { httpsPorts: [8443] } });
  await sandbox.commands.run("openssl req -config /dev/null -x509 -newkey ed25519 -nodes -subj /CN=self -keyout key -out cert");
  await serve(sandbox, "8443 cert key");
  await serve(sandbox, "8444 cert key");
  assert.equal((await get({ ...byHeader(sandbox, 8443), ...token(sandbox) })).status, 200);
  assert.equal((await get({ ...byHeader(sandbox, 8444), ...token(sandbox) })).status, 502);
});
