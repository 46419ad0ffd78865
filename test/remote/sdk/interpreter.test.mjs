// @e2b/code-interpreter, in the template that deploy/templates/code-interpreter builds.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Sandbox, TimeoutError } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create({ timeoutMs: 900_000, envs: { GIVEN: "at create" } });
after(() => sandbox.kill());

async function run(code, options) {
  const execution = await sandbox.runCode(code, options);
  assert.equal(execution.error, undefined);
  return execution;
}

const text = async (code, options) => (await run(code, options)).text;

async function chart(code) {
  const { results } = await run(`import matplotlib.pyplot as plt\n${code}\nplt.show()`);
  assert.equal(results.length, 1);
  assert.equal(Buffer.from(results[0].png, "base64").toString("latin1", 1, 4), "PNG");
  return results[0].chart;
}

test("state lasts between calls, and the last expression is the result", async () => {
  const first = await run("x = 20");
  const second = await run("import asyncio\nawait asyncio.sleep(0)\nx + 22");
  assert.deepEqual([first.results, second.text, second.executionCount], [[], "42", first.executionCount + 1]);
  assert.deepEqual([await text("'two\\nlines'"), await text("['a']")], ["two\nlines", "['a']"]);
});

test("code runs as the user, with the sandbox's files and variables, and its own for one call", async () => {
  await sandbox.files.write("given.txt", "written");
  assert.equal(await text("import getpass, os\nf'{getpass.getuser()} {os.getcwd()} {open(\"given.txt\").read()}'"), "user /home/user written");
  assert.equal(await text("os.environ['GIVEN']", { envs: { GIVEN: "for one call" } }), "for one call");
  assert.equal(await text("os.environ['GIVEN']"), "at create");
  assert.equal((await run("!sudo whoami")).logs.stdout.join("").trim(), "root");
});

test("both streams arrive while the code runs", async () => {
  const code = "import os, sys, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('é', file=sys.stderr)";
  const { logs } = await run(code, { onStdout: () => sandbox.files.write("go", "") });
  assert.deepEqual([logs.stdout.join(""), logs.stderr.join("")], ["waiting\n", "é\n"]);
});

test("an exception has its name, value and traceback", async () => {
  const { error } = await sandbox.runCode("def divide(): return 1 / 0\ndivide()");
  assert.deepEqual([error.name, error.value], ["ZeroDivisionError", "division by zero"]);
  assert.match(error.traceback, /return 1 ?\/ ?0/);
  assert.equal((await sandbox.runCode("input()")).error.name, "StdinNotImplementedError");
  await assert.rejects(sandbox.runCode("1", { language: "r" }), /'r' has no Jupyter kernel/);
});

test("results come as HTML, JSON, images and tables", async () => {
  const { results } = await run("from IPython.display import HTML, Markdown\ndisplay(HTML('<b>hi</b>'), Markdown('*hi*'))\n{'a': [1, float('nan')]}");
  assert.deepEqual([results[0].html, results[1].markdown, results[2].json], ["<b>hi</b>", "*hi*", { a: [1, null] }]);
  assert.deepEqual(results.map((result) => result.isMainResult), [false, false, true]);
  assert.ok((await run("from PIL import Image\nImage.new('RGB', (2, 2))")).results[0].png);
  const [table] = (await run("import pandas\npandas.DataFrame({'n': [1, 2], 'x': [0.1, None], 'name': ['a', None]})")).results;
  assert.deepEqual(table.data, { n: [1, 2], x: [0.1, null], name: ["a", null] });
  assert.match(table.html, /<table/);
});

test("a figure comes with its data", async () => {
  const line = await chart("plt.plot([1, 2], [3, 4], label='up'); plt.axhline(1); plt.title('T'); plt.xlabel('Time (s)'); plt.yscale('log')");
  assert.deepEqual(
    [line.type, line.title, line.x_label, line.x_unit, line.y_scale, line.elements],
    ["line", "T", "Time (s)", "s", "log", [{ label: "up", points: [[1, 3], [2, 4]] }]],
  );
  assert.equal(line.x_ticks.length, line.x_tick_labels.length);
  const dated = await chart("from datetime import date\nplt.scatter([date(2024, 1, 1), date(2024, 1, 9)], ['a', 'b'])");
  assert.deepEqual(
    [dated.type, dated.x_scale, dated.y_scale, dated.elements[0].points[1]],
    ["scatter", "datetime", "categorical", ["2024-01-09T00:00:00+00:00", "b"]],
  );
  for (const kind of ["bar", "barh"]) {
    const bars = await chart(`plt.${kind}(['a', 'b'], [3, 5], label='g')`);
    assert.deepEqual([bars.type, bars.elements], ["bar", [{ label: "a", group: "g", value: 3 }, { label: "b", group: "g", value: 5 }]]);
  }
  const pie = await chart("plt.pie([1, 3], labels=['a', 'b'])");
  assert.deepEqual(pie.elements, [{ label: "a", angle: 90, radius: 1 }, { label: "b", angle: 270, radius: 1 }]);
  for (const options of ["", "vert=False, patch_artist=True"]) {
    const boxes = await chart(`plt.boxplot([[0, 1], [1, 2, 3, 4, 50]], labels=['a', 'b'], ${options})`);
    assert.deepEqual(boxes.elements[1], { label: "b", min: 1, first_quartile: 2, median: 3, third_quartile: 4, max: 4, outliers: [50] });
  }
  const several = await chart("f, (a, b) = plt.subplots(2); f.suptitle('Both'); a.plot([1, 2, 3, 2, 1]); b.imshow([[1]])");
  assert.deepEqual([several.type, several.title, several.elements.map(({ type }) => type)], ["superchart", "Both", ["line", "unknown"]]);
});

test("contexts are apart, and are listed, restarted and removed", async () => {
  await run("mine = 1");
  const context = await sandbox.createCodeContext({ cwd: "/tmp" });
  assert.equal(await text("import os\nown = 1\nos.getcwd(), 'mine' in dir()", { context }), "('/tmp', False)");
  assert.deepEqual((await sandbox.listCodeContexts()).at(-1), { id: context.id, language: "python", cwd: "/tmp" });
  const cut = await sandbox.runCode("print('busy', flush=True)\nwhile True: pass", { context, onStdout: () => sandbox.restartCodeContext(context) });
  assert.equal(cut.error.name, "KernelDied");
  assert.equal(await text("'own' in dir()", { context }), "False");
  await sandbox.removeCodeContext(context);
  await assert.rejects(sandbox.runCode("1", { context }), /no context/);
  assert.equal(await text("mine"), "1");
});

test("a timeout interrupts the code and keeps the state, and a kernel that dies is replaced", async () => {
  await run("kept = 7");
  await assert.rejects(sandbox.runCode("import time\ntime.sleep(600)", { timeoutMs: 1000, envs: { GIVEN: "cut" } }), TimeoutError);
  assert.equal(await text("import os\nkept, os.environ['GIVEN']"), "(7, 'at create')");
  assert.equal((await sandbox.runCode("os._exit(1)")).error.name, "KernelDied");
  assert.equal(await text("'kept' in dir()"), "False");
});

test("the state outlasts a pause", async () => {
  await run("paused = 8");
  await sandbox.pause();
  await sandbox.connect();
  assert.equal(await text("paused"), "8");
});
