// The template builder. IMAGE is a small image with no account but root's, and OTHER_KEY is another tenant's.

import assert from "node:assert/strict";
import fs from "node:fs";
import path from "node:path";
import { test } from "node:test";
import { e2b, eventually } from "./sdk.mjs";

const { BuildError, Sandbox, Template, waitForFile } = e2b;
const { IMAGE, OTHER_KEY } = process.env;

/** Builds a template that is deleted when the test ends, and returns it with its log. */
async function build(t, template, name, options = {}) {
  const log = [];
  t.after(() => Sandbox.deleteSnapshot(name.split(":")[0]));
  return { log, ...(await Template.build(template, name, { onBuildLogs: (entry) => log.push(entry.message), ...options })) };
}

/** Returns what a script prints in a new sandbox of a template's. */
async function run(name, script, options = {}) {
  const sandbox = await Sandbox.create(name, options);
  try {
    return (await sandbox.commands.run(script)).stdout;
  } finally {
    await sandbox.kill();
  }
}

/** Makes a directory of files for COPY, and returns a builder that uses it. */
function withFiles(files) {
  const dir = fs.mkdtempSync("context-");
  for (const [name, text] of Object.entries(files)) {
    fs.mkdirSync(path.dirname(`${dir}/${name}`), { recursive: true });
    fs.writeFileSync(`${dir}/${name}`, text, { mode: name.endsWith(".sh") ? 0o755 : 0o644 });
  }
  return [Template({ fileContextPath: dir }), dir];
}

const saying = (text) => Template().fromBaseImage().runCmd(`echo ${text} >~/says`);

test("every kind of step shapes the template, and the log has each with its output", async (t) => {
  const [start, dir] = withFiles({ "one.txt": "one\n", "two.txt": "two\n", "app/run.sh": "echo ran\n", "app/lib/a.py": "a\n" });
  fs.symlinkSync("run.sh", `${dir}/app/link`);
  fs.linkSync(`${dir}/app/lib/a.py`, `${dir}/app/lib/b.py`);
  const { log, templateId, buildId } = await build(
    t,
    start
      .fromBaseImage()
      .setEnvs({ WORD: 'it\'s "$(so)" \\$5', PATH: "/opt/tools:$PATH" })
      .runCmd('echo "$(whoami) in $PWD: $WORD"; echo $PATH | grep -c /opt/tools:/usr')
      .runCmd("whoami >/etc/made-by", { user: "root" })
      .copy("one.txt", "/opt/renamed", { user: "root", mode: 0o600 })
      .copy("*.txt", "texts/")
      .setUser("ann")
      .setWorkdir("/srv/app")
      .copy("app", ".")
      .copy("two.txt", "lib")
      .makeDir("made")
      .makeSymlink("made", "also")
      .rename("lib/two.txt", "made/two.txt"),
    "steps",
    { cpuCount: 1, memoryMB: 256 },
  );
  assert.ok(log.includes(`user in /home/user: it's "$(so)" $5`), log.join("\n"));
  assert.ok(log.includes("1") && log.includes("step 3 of 12: RUN whoami >/etc/made-by"), log.join("\n"));
  assert.equal(
    await run(
      "steps",
      `whoami; pwd; cat /etc/made-by /home/user/texts/* also/two.txt lib/b.py; ./link; echo "[$WORD]"
       stat -c '%U %a' /opt/renamed /home/user/texts/one.txt . run.sh link`,
    ),
    "ann\n/srv/app\nroot\none\ntwo\ntwo\na\nran\n[]\nroot 600\nuser 644\nann 755\nann 755\nann 777\n",
  );
  const sandbox = await Sandbox.create(templateId);
  t.after(() => sandbox.kill());
  const info = await sandbox.getInfo();
  assert.deepEqual([info.templateId, info.name, info.cpuCount, info.memoryMB], [templateId, "steps", 1, 256]);
  assert.equal((await Template.getBuildStatus({ templateId, buildId })).status, "ready");
});

test("a plain image gets the user, and keeps its PATH in a login shell", async (t) => {
  await build(t, Template().fromImage(IMAGE).runCmd("id -un >built-by"), "plain");
  assert.equal(await run("plain", "cat built-by; id -u; pwd; tool; stat -c %U .skeleton"), "user\n1001\n/home/user\nthe tool\nuser\n");
});

test("a Dockerfile builds", async (t) => {
  const [start] = withFiles({ "a.txt": "copied\n" });
  const dockerfile = `FROM ${IMAGE}\nARG WHO=root\nENV GREETING=hello\nWORKDIR /app\nCOPY a.txt .\nRUN echo $GREETING $WHO $(id -u) >said\n`;
  await build(t, start.fromDockerfile(dockerfile), "docker");
  assert.equal(await run("docker", "whoami; cat a.txt said"), "user\ncopied\nhello root 0\n");
});

test("the start command runs in each sandbox, which is ready when create returns", async (t) => {
  const server = Template()
    .fromBaseImage()
    .setEnvs({ FIRST: "built", SECOND: "built" })
    .setStartCmd("echo $FIRST $SECOND >>starts; sleep 0.2; touch /dev/shm/up; exec sleep 1000", waitForFile("/dev/shm/up"));
  await build(t, server, "server");
  await build(t, Template().fromTemplate("server").runCmd("echo $FIRST >child"), "child");
  const state = "ls /dev/shm/up; cat starts; pgrep -cxf 'sleep 1000'";
  assert.equal(await run("server", state, { envs: { SECOND: "given" } }), "/dev/shm/up\nbuilt given\n1\n");
  assert.equal(await run("child", `cat child; ${state}`), "built\n/dev/shm/up\nbuilt built\n1\n");

  const sandbox = await Sandbox.create("server");
  t.after(() => sandbox.kill());
  await sandbox.pause();
  await sandbox.connect();
  assert.equal((await sandbox.commands.run(state)).stdout, "/dev/shm/up\nbuilt built\n1\n");
  await sandbox.pause({ keepMemory: false });
  await sandbox.connect();
  assert.equal((await sandbox.commands.run(state)).stdout, "/dev/shm/up\nbuilt built\nbuilt built\n1\n");
});

test("a failure names its step and its cause, and leaves the earlier build in place", async (t) => {
  await build(t, saying("good"), "fails");
  for (const [template, step, message] of [
    [saying("bad").runCmd("echo the cause >&2; exit 3"), "2", /step 2 of 2: RUN echo.*status 3.*the cause/],
    [saying("bad").setStartCmd("echo no port; exit 4", "false"), "finalize", /start command ended with status 4.*no port/],
    [saying("bad").setEnvs({ LONG: "x".repeat(20_000) }), "finalize", /at most 16384/],
    [Template().fromBaseImage().aptInstall("jq"), "1", /no system package.*fromImage/s],
    [Template().fromTemplate("absent"), "base", /no template or snapshot "absent"/],
    [Template().fromImage(`${IMAGE}:absent`), "base", /MANIFEST_UNKNOWN/],
  ]) {
    await assert.rejects(Template.build(template, "fails"), (error) => error instanceof BuildError && message.test(error.message));
    const started = await Template.buildInBackground(template, "fails");
    const reason = await eventually("the build fails", async () => (await Template.getBuildStatus(started)).reason);
    assert.equal(reason.step, step);
  }
  assert.equal(await run("fails", "cat says"), "good\n");
  const aws = Template().fromAWSRegistry(IMAGE, { accessKeyId: "a", secretAccessKey: "b", region: "c" });
  await assert.rejects(Template.build(aws, "fails"), /fromAWSRegistry is not supported/);
  await assert.rejects(Template.build(saying("x"), "base"), /operator's templates/);
  await assert.rejects(Template.build(saying("x"), "fails", { memoryMB: 1 << 20 }), /403.*memoryMB/);
});

test("tags name builds, and move", async (t) => {
  assert.equal(await Template.exists("tagged"), false);
  const first = await build(t, saying("first"), "tagged:v1", { tags: ["stable"] });
  const second = await build(t, saying("second"), "tagged");
  assert.deepEqual([first.tags, second.tags, first.templateId], [["v1", "stable"], ["default"], second.templateId]);
  assert.deepEqual([await Template.exists("tagged"), await Template.exists("base")], [true, true]);
  const says = (tag) => run(`tagged${tag}`, "cat says");
  assert.deepEqual(await Promise.all(["", ":stable", `:${first.buildId}`].map(says)), ["second\n", "first\n", "first\n"]);

  assert.deepEqual(await Template.assignTags("tagged", "stable"), { buildId: second.buildId, tags: ["stable"] });
  await Template.removeTags("tagged", "v1");
  const tags = await Template.getTags(first.templateId);
  assert.deepEqual(tags.map(({ tag, buildId }) => [tag, buildId]), [["default", second.buildId], ["stable", second.buildId]]);
  await assert.rejects(says(":v1"), /404/);
  assert.equal(await says(`:${first.buildId}`), "first\n");

  await build(t, saying("third"), "tagged", { tags: ["default", "stable"] });
  await assert.rejects(says(`:${second.buildId}`), /404/);
  assert.equal(await says(":stable"), "third\n");
  assert.equal(await Sandbox.deleteSnapshot("tagged"), true);
  assert.equal(await Template.exists("tagged"), false);
});

test("another key can neither see nor use a template, and has the name to itself", async (t) => {
  const mine = await build(t, saying("mine"), "shared-name");
  const other = { apiKey: OTHER_KEY };
  assert.equal(await Template.exists("shared-name", other), false);
  for (const name of ["shared-name", "team/shared-name", mine.templateId, `${mine.templateId}:${mine.buildId}`]) {
    assert.equal(await run(name, "cat says"), "mine\n");
    await assert.rejects(Sandbox.create(name, other), /404/);
    await assert.rejects(Template.assignTags(name, "taken", other), /404/);
    assert.equal(await Sandbox.deleteSnapshot(name, other), false);
  }
  await assert.rejects(Template.build(Template().fromTemplate(mine.templateId), "copy", other), /no template/);
  await assert.rejects(Template.getTags(mine.templateId, other), /404/);
  await assert.rejects(Template.getBuildStatus(mine, other), /404/);
  await Template.build(saying("theirs"), "shared-name", other);
  assert.deepEqual([await run("shared-name", "cat says"), await run("shared-name", "cat says", other)], ["mine\n", "theirs\n"]);
  assert.equal(await Sandbox.deleteSnapshot("shared-name", other), true);
});
