import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import { constants } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { type CallOptions, type Connection, type Request, required } from "./connection.js";
import { CordonError, invalid } from "./errors.js";
import { duration } from "./fields.js";
import type { CommandInfo, Result } from "./gen/cordon/v1/command_pb.js";
import { type Data, Input } from "./input.js";

const RETRY_MS = 50;

/** A program and its arguments, or a script for /bin/sh. */
export type Argv = readonly string[] | string;

export interface SpawnOptions extends CallOptions {
  /** The command's input. If it throws, the command is killed. Default: none. */
  stdin?: Data | undefined;
  /** Variables on top of the sandbox's. Nothing comes from this process. */
  env?: Record<string, string> | undefined;
  /** Absolute, or relative to the workspace. Default: the workspace. */
  cwd?: string | undefined;
  /** When the command and its descendants are killed. Unlike an abort, it leaves a result. Default: never. */
  timeoutMs?: number | undefined;
  /** As 2>&1: all output arrives as stdout, in the order of its writing. Default: two streams. */
  mergeStderr?: boolean | undefined;
}

export interface WaitOptions {
  /** How much to keep of the start of each stream. Default: 16 MiB. */
  maxOutputBytes?: number | undefined;
}

/** A piece of a command's output. It can end within a UTF-8 character. */
export interface Output {
  stream: "stdout" | "stderr";
  data: Buffer;
}

/** How a command ended, with the output that had not been read. */
export interface ExecResult extends Omit<Result, "$typeName" | "$unknown"> {
  /** Decoded as UTF-8. */
  stdout: string;
  stderr: string;
  stdoutBytes: Buffer;
  stderrBytes: Buffer;
  /** Some output was beyond maxOutputBytes. The cut is never inside a UTF-8 character. */
  truncated: boolean;
}

/** A running command. Iterate for its output; until that is read, the command is held back. */
export class Command implements AsyncIterable<Output>, AsyncDisposable {
  readonly #api: Connection;
  readonly #sandbox: string;
  readonly #abort = new AbortController();
  readonly #output: AsyncGenerator<Output | undefined, void>;
  readonly #offsets = { stdout: 0n, stderr: 0n };
  #id = "";
  #result: Result | undefined;
  #failure: unknown;

  private constructor(api: Connection, reconnectMs: number, sandbox: string, argv: Argv, options: SpawnOptions) {
    this.#api = api;
    this.#sandbox = sandbox;
    this.#output = this.#follow(argv, options, reconnectMs);
  }

  /** @internal Use Sandbox.spawn. */
  static async start(api: Connection, reconnectMs: number, sandbox: string, argv: Argv, options: SpawnOptions) {
    const command = new Command(api, reconnectMs, sandbox, argv, options);
    await command.#output.next();
    return command;
  }

  /** Its id in the sandbox, or "" if it could not start. */
  get id(): string {
    return this.#id;
  }

  /** Leaving the loop leaves the command running, and a later loop or wait() goes on from there. */
  async *[Symbol.asyncIterator](): AsyncGenerator<Output, void> {
    for (let next = await this.#output.next(); !next.done; next = await this.#output.next()) {
      if (next.value) yield next.value;
    }
    if (!this.#result) throw this.#failure ?? this.#abort.signal.reason;
  }

  /** Waits for the end. However the command ended, that is a result. */
  async wait({ maxOutputBytes = 16 << 20 }: WaitOptions = {}): Promise<ExecResult> {
    const kept = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
    const room = { stdout: maxOutputBytes, stderr: maxOutputBytes };
    for await (const { stream, data } of this) {
      if (room[stream] > 0) kept[stream].push(data.subarray(0, room[stream]));
      room[stream] -= data.length;
    }
    const { $typeName, $unknown, ...result } = required(this.#result);
    const [stdoutBytes, stderrBytes] = [join(kept.stdout, room.stdout < 0), join(kept.stderr, room.stderr < 0)];
    const truncated = room.stdout < 0 || room.stderr < 0;
    return { ...result, stdout: `${stdoutBytes}`, stderr: `${stderrBytes}`, stdoutBytes, stderrBytes, truncated };
  }

  /** Signals the command's process group. It does nothing once the command has ended. */
  async kill(signal: NodeJS.Signals = "SIGTERM"): Promise<void> {
    if (!(signal in constants.signals)) throw invalid("signal", `there is no ${signal}`);
    if (this.#result) return;
    const request = { sandbox: this.#sandbox, commandId: this.#id, signal: constants.signals[signal] };
    await this.#api.call("signalCommand", request).catch((error) => {
      if (error.reason !== "COMMAND_NOT_FOUND") throw error;
    });
  }

  /** Kills the command and its descendants, unless it has ended. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.#abort.abort();
    await this.#output.return();
  }

  /** Yields undefined at each start or resumption, and otherwise output, up to the result. */
  async *#follow(argv: Argv, options: SpawnOptions, reconnectMs: number): AsyncGenerator<Output | undefined, void> {
    const { stdin, env, cwd, timeoutMs, mergeStderr, signal } = options;
    signal?.throwIfAborted();
    const start = {
      sandbox: this.#sandbox,
      requestId: randomUUID(),
      emptyStdin: stdin === undefined,
      command: {
        argv: (typeof argv === "string" ? ["/bin/sh", "-c", argv] : argv).map((arg) => Buffer.from(arg)),
        env,
        cwd,
        timeout: timeoutMs === undefined ? undefined : duration(timeoutMs),
        mergeStderr,
      },
    };
    const input = new Input(stdin ?? "");
    const abort = () => this.#abort.abort(signal?.reason);
    signal?.addEventListener("abort", abort);
    let lifeline: Socket | undefined;
    try {
      // Not by the clock, or a process that was suspended or blocked would give up without a try.
      for (let waitedMs = 0; ; waitedMs += await sleep(RETRY_MS, RETRY_MS)) {
        const { stdout: stdoutOffset, stderr: stderrOffset } = this.#offsets;
        const value = { ...start, commandId: this.#id, stdoutOffset, stderrOffset };
        try {
          for await (const output of this.#attempt({ request: { case: "start", value } }, input)) {
            waitedMs = 0;
            if (!output) {
              const earlier = lifeline;
              lifeline = await this.#api.lifeline(this.#sandbox, `request ${start.requestId}`, this.#abort.signal);
              earlier?.destroy();
            }
            yield output;
          }
          return;
        } catch (error) {
          const away = error instanceof CordonError && ["UNREACHABLE", "SHUTTING_DOWN"].includes(error.reason);
          // A supervisor that means to come back leaves its socket.
          if (away && waitedMs < reconnectMs && existsSync(this.#api.socket)) continue;
          this.#failure = error;
          throw error;
        }
      }
    } finally {
      signal?.removeEventListener("abort", abort);
      lifeline?.destroy();
      input.close();
    }
  }

  async *#attempt(start: Request<"exec">, input: Input): AsyncGenerator<Output | undefined, void> {
    let onStarted = (_: CommandInfo) => {};
    const started = new Promise<CommandInfo>((resolve) => {
      onStarted = resolve;
    });
    async function* requests(): AsyncGenerator<Request<"exec">> {
      yield start;
      const { stdinOffset, stdinEnded } = await started;
      if (stdinEnded) return;
      for await (const value of input.from(Number(stdinOffset))) {
        yield { request: { case: "input", value: { input: { case: "stdin", value } } } };
      }
      // Closing the request side would not do: Node also closes it when a call is cancelled.
      yield { request: { case: "input", value: { input: { case: "stdinEnd", value: {} } } } };
    }
    const responses = this.#api.stream("exec", requests(), { signal: this.#abort.signal });
    for await (const { response } of responses) {
      if (response.case === "started") {
        this.#id = response.value.id;
        onStarted(response.value);
        yield undefined;
      } else if (response.case === "result") {
        // Leaving cancels the call, which tells the supervisor that the result has arrived.
        this.#result = response.value;
        return;
      } else if (response.case !== undefined) {
        const { data, offset, dropped } = response.value;
        if (dropped > 0n) throw new CordonError("OUTPUT_LOST", `${dropped} bytes of ${response.case} were lost`);
        this.#offsets[response.case] = offset + BigInt(data.length);
        yield { stream: response.case, data: Buffer.from(data.buffer, data.byteOffset, data.length) };
      }
    }
    throw new Error("the supervisor did not say how the command ended");
  }
}

/** Joins the pieces of a stream. If it was cut short, a character that the cut has split is left out. */
function join(pieces: Buffer[], cut: boolean): Buffer {
  const data = Buffer.concat(pieces);
  for (let n = 1; cut && n <= Math.min(3, data.length); n++) {
    const byte = data.readUInt8(data.length - n);
    // The first byte of a character has a leading one for each of its bytes.
    if (byte >= 0xc0) return Math.clz32(~(byte << 24)) > n ? data.subarray(0, -n) : data;
    if (byte < 0x80) break;
  }
  return data;
}
