import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import { constants } from "node:os";
import { PassThrough } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { type CallOptions, type Connection, type Response, required } from "./connection.js";
import { CordonError, invalid } from "./errors.js";
import { build } from "./fields.js";
import {
  type CommandInfo,
  type Input as InputMessage,
  InputSchema,
  type Result,
  TerminalSizeSchema,
} from "./gen/cordon/v1/command_pb.js";
import { type Data, Input } from "./input.js";
import { duration } from "./units.js";

const RETRY_MS = 50;

/** A program and its arguments, or a script for /bin/sh. */
export type Argv = readonly string[] | string;

/** A terminal's size in characters. */
export interface TerminalSize {
  columns: number;
  rows: number;
}

export interface CommandOptions extends CallOptions {
  /** Variables on top of the sandbox's. Nothing comes from this process. */
  env?: Record<string, string> | undefined;
  /** Absolute, or relative to the workspace. Default: the workspace. */
  cwd?: string | undefined;
  /** When the command and its descendants are killed. Unlike an abort, it leaves a result. Default: never. */
  timeoutMs?: number | undefined;
  /** USER or USER:GROUP of the image, in a sandbox whose commands are root. Default: the sandbox's user. */
  user?: string | undefined;
  /** As 2>&1: all output arrives as stdout, in the order of its writing. Default: two streams. */
  mergeStderr?: boolean | undefined;
  /** Run on a terminal, whose output arrives as stdout. `true` is 80 by 24. Default: pipes. */
  terminal?: TerminalSize | boolean | undefined;
  /** Keep the input open for Command.write. Default: only on a terminal. */
  openStdin?: boolean | undefined;
}

export interface SpawnOptions extends CommandOptions {
  /** The command's whole input. If it throws, the command is killed. Default: none. */
  stdin?: Data | undefined;
}

/** How many bytes of each stream come before some point. */
export interface Offsets {
  stdout: bigint;
  stderr: bigint;
}

export interface AttachOptions extends CallOptions {
  /** Input for the command. Its end is the end of the command's input. Default: what Command.write is given. */
  stdin?: Data | undefined;
  /** Where to go on from, as an earlier attachment's `offsets` says. Default: the start. */
  offsets?: Offsets | undefined;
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
  /** Some output was beyond maxOutputBytes, or a detached command's was no longer kept. The cut is never inside a UTF-8 character. */
  truncated: boolean;
}

/** @internal Returns the API's description of a command. */
export function describe(argv: Argv, { env, cwd, timeoutMs, user, mergeStderr, terminal }: CommandOptions) {
  return {
    argv: (typeof argv === "string" ? ["/bin/sh", "-c", argv] : argv).map((arg) => Buffer.from(arg)),
    env,
    cwd,
    timeout: timeoutMs === undefined ? undefined : duration(timeoutMs),
    user,
    mergeStderr,
    terminal: terminal === true ? {} : terminal || undefined,
  };
}

/** @internal Signals a command's process group. */
export async function kill(api: Connection, sandbox: string, commandId: string, signal: NodeJS.Signals): Promise<void> {
  if (!(signal in constants.signals)) throw invalid("signal", `there is no ${signal}`);
  await api.call("signalCommand", { sandbox, commandId, signal: constants.signals[signal] });
}

/** @internal The sandbox that a command runs in, and how to reach it. */
export interface Site {
  api: Connection;
  reconnectMs: number;
  sandbox: string;
}

/** The part of following a command that differs between Exec and Attach. */
interface Call {
  detached: boolean;
  /** What the lifeline is for. */
  subject: string;
  /** Makes the call. id is "" unless this resumes an earlier one. */
  open(
    id: string,
    offsets: { stdoutOffset: bigint; stderrOffset: bigint },
    inputs: AsyncIterable<InputMessage>,
    signal: AbortSignal,
  ): AsyncIterable<Response<"exec" | "attach">>;
}

async function* requests<Start>(start: Start, inputs: AsyncIterable<InputMessage>) {
  yield { request: { case: "start" as const, value: start } };
  for await (const value of inputs) yield { request: { case: "input" as const, value } };
}

/** A running command, or an attachment to a detached one. Iterate for its output; until that is read, it is held back. */
export class Command implements AsyncIterable<Output>, AsyncDisposable {
  readonly #site: Site;
  readonly #call: Call;
  readonly #abort = new AbortController();
  readonly #output: AsyncGenerator<Output | undefined, void>;
  readonly #offsets: Offsets;
  readonly #input: Input;
  /** What write has been given. It is the source of the input, unless there is a stdin. */
  readonly #written: PassThrough | undefined;
  /** How much input the command has had from others. */
  #inputBase = 0;
  /** The command's record when this handle first reached it. */
  #info: CommandInfo | undefined;
  #resize: InputMessage | undefined;
  #onResize = () => {};
  #dropped = 0n;
  #result: Result | undefined;
  #failure: unknown;

  private constructor(site: Site, call: Call, { stdin, offsets, signal }: AttachOptions) {
    this.#site = site;
    this.#call = call;
    this.#offsets = { stdout: 0n, stderr: 0n, ...offsets };
    this.#written = stdin === undefined ? new PassThrough() : undefined;
    this.#input = new Input(stdin ?? this.#written ?? "");
    this.#output = this.#follow(signal);
  }

  /** @internal Use Sandbox.spawn. */
  static async start(site: Site, argv: Argv, options: SpawnOptions): Promise<Command> {
    const { stdin, terminal, openStdin = Boolean(terminal), signal } = options;
    if (stdin !== undefined && options.openStdin) throw invalid("openStdin", "give only one of stdin and openStdin");
    const requestId = randomUUID();
    const closed = stdin === undefined && !openStdin;
    const start = {
      sandbox: site.sandbox,
      requestId,
      emptyStdin: closed && !terminal,
      command: describe(argv, options),
    };
    const open: Call["open"] = (commandId, offsets, inputs, signal) =>
      site.api.stream("exec", requests({ ...start, ...offsets, commandId }, inputs), { signal });
    const call = { detached: false, subject: `request ${requestId}`, open };
    return new Command(site, call, { stdin: closed ? "" : stdin, signal }).#begin();
  }

  /** @internal Use DetachedCommand.attach. */
  static async attach(site: Site, commandId: string, options: AttachOptions): Promise<Command> {
    const start = { sandbox: site.sandbox, commandId, resumable: true };
    const open: Call["open"] = (id, offsets, inputs, signal) =>
      site.api.stream("attach", requests({ ...start, ...offsets, resumed: id !== "" }, inputs), { signal });
    return new Command(site, { detached: true, subject: `command ${commandId}`, open }, options).#begin();
  }

  async #begin(): Promise<this> {
    await this.#output.next();
    return this;
  }

  /** Its id in the sandbox, or "" if it could not start. */
  get id(): string {
    return this.#info?.id ?? "";
  }

  /** How far each stream has been read. */
  get offsets(): Offsets {
    return { ...this.#offsets };
  }

  /** How many bytes of a detached command's output were skipped, since they were no longer kept. */
  get droppedBytes(): bigint {
    return this.#dropped;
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
    const truncated = room.stdout < 0 || room.stderr < 0 || this.#dropped > 0n;
    return { ...result, stdout: `${stdoutBytes}`, stderr: `${stderrBytes}`, stdoutBytes, stderrBytes, truncated };
  }

  /** Queues input, such as keys for a terminal. It is dropped once the command has ended. */
  write(data: string | Uint8Array): void {
    const written = this.#openInput();
    // Copied, since the caller may use its buffer again.
    if (!written.destroyed) written.write(Buffer.from(data));
  }

  /** Ends the input, after what has been written. On a terminal, it types the end-of-file character. */
  endInput(): void {
    if (!this.#written?.writableEnded) this.#openInput().end();
  }

  /** Changes the size of the command's terminal, ahead of any input that is written later. */
  resize(size: TerminalSize): void {
    if (this.#info && !this.#info.terminal) throw invalid("resize", "the command has no terminal");
    const resize = build(TerminalSizeSchema, size, "resize");
    // The supervisor would refuse it by ending the call, which kills the command.
    if (Math.max(resize.columns, resize.rows) > 65_535) throw invalid("resize", "want at most 65535 columns and rows");
    this.#resize = build(InputSchema, { resize });
    this.#onResize();
  }

  /** Signals the command's process group. It does nothing once the command has ended. */
  async kill(signal: NodeJS.Signals = "SIGTERM"): Promise<void> {
    if (this.#result && signal in constants.signals) return;
    await kill(this.#site.api, this.#site.sandbox, this.id, signal).catch((error) => {
      if (error.reason !== "COMMAND_NOT_FOUND") throw error;
    });
  }

  /** Kills the command and its descendants, unless it has ended. A detached command is left running. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.#abort.abort();
    await this.#output.return();
  }

  #openInput(): PassThrough {
    if (!this.#written || this.#written.writableEnded || (this.#info?.stdinEnded && !this.#info.terminal)) {
      throw invalid(
        "stdin",
        "the command's input is not open; start it with openStdin or on a terminal, with no stdin",
      );
    }
    return this.#written;
  }

  /** Yields undefined at each start or resumption, and otherwise output, up to the result. */
  async *#follow(signal: AbortSignal | undefined): AsyncGenerator<Output | undefined, void> {
    const { api, sandbox, reconnectMs } = this.#site;
    signal?.throwIfAborted();
    const abort = () => this.#abort.abort(signal?.reason);
    signal?.addEventListener("abort", abort);
    let lifeline: Socket | undefined;
    try {
      // Not by the clock, or a process that was suspended or blocked would give up without a try.
      for (let waitedMs = 0; ; waitedMs += await sleep(RETRY_MS, RETRY_MS)) {
        try {
          for await (const output of this.#attempt()) {
            waitedMs = 0;
            if (!output) {
              const earlier = lifeline;
              lifeline = await api.lifeline(sandbox, this.#call.subject, this.#abort.signal);
              earlier?.destroy();
            }
            yield output;
          }
          return;
        } catch (error) {
          const away = error instanceof CordonError && ["UNREACHABLE", "SHUTTING_DOWN"].includes(error.reason);
          // A supervisor that means to come back leaves its socket.
          if (away && waitedMs < reconnectMs && existsSync(api.socket)) continue;
          this.#failure = error;
          throw error;
        }
      }
    } finally {
      signal?.removeEventListener("abort", abort);
      lifeline?.destroy();
      this.#input.close();
      this.#written?.destroy();
    }
  }

  async *#attempt(): AsyncGenerator<Output | undefined, void> {
    let onStarted = (_: CommandInfo) => {};
    const started = new Promise<CommandInfo>((resolve) => {
      onStarted = resolve;
    });
    const offsets = { stdoutOffset: this.#offsets.stdout, stderrOffset: this.#offsets.stderr };
    const inputs = this.#withResizes(started, this.#stdin(started, this.#info !== undefined));
    for await (const { response } of this.#call.open(this.id, offsets, inputs, this.#abort.signal)) {
      if (response.case === "started") {
        this.#info ??= response.value;
        onStarted(response.value);
        yield undefined;
      } else if (response.case === "result") {
        // Leaving cancels the call, which tells the supervisor that the result has arrived.
        this.#result = response.value;
        return;
      } else if (response.case !== undefined) {
        const { data, offset, dropped } = response.value;
        if (dropped > 0n && !this.#call.detached) {
          throw new CordonError("OUTPUT_LOST", `${dropped} bytes of ${response.case} were lost`);
        }
        const skipped = dropped > 0n ? restOfCharacter(data) : 0;
        this.#dropped += dropped + BigInt(skipped);
        this.#offsets[response.case] = offset + BigInt(data.length);
        if (data.length === skipped) continue;
        yield { stream: response.case, data: Buffer.from(data.buffer, data.byteOffset, data.length).subarray(skipped) };
      }
    }
    throw new Error("the supervisor did not say how the command ended");
  }

  /** Yields the input that the command has not had, and its end. */
  async *#stdin(started: Promise<CommandInfo>, resumed: boolean): AsyncGenerator<InputMessage, void> {
    const { stdinOffset, stdinEnded, terminal } = await started;
    // A terminal takes more keys after an end of file that an earlier attachment has typed.
    if (stdinEnded && !(terminal && (!resumed || this.#info?.stdinEnded))) return;
    // Whatever the command has had beyond this handle's input is another attachment's.
    this.#inputBase = Math.max(this.#inputBase, Number(stdinOffset) - this.#input.length);
    for await (const stdin of this.#input.from(Number(stdinOffset) - this.#inputBase))
      yield build(InputSchema, { stdin });
    // Closing the request side would not do: Node also closes it when a call is cancelled.
    yield build(InputSchema, { stdinEnd: {} });
  }

  /** Yields stdin's messages, and on a terminal each new size as soon as there is one. */
  async *#withResizes(started: Promise<CommandInfo>, stdin: AsyncGenerator<InputMessage, void>) {
    if (!(await started).terminal) return yield* stdin;
    let sent: InputMessage | undefined;
    let next: Promise<IteratorResult<InputMessage, void>> | undefined;
    for (let ended = false; ; ) {
      while (this.#resize && this.#resize !== sent) {
        sent = this.#resize;
        yield sent;
      }
      // Not Promise.race, which would keep every piece of input until the next resize.
      const step = await new Promise<IteratorResult<InputMessage, void> | undefined>((resolve, reject) => {
        this.#onResize = () => resolve(undefined);
        if (ended) return;
        next ??= stdin.next();
        next.then(resolve, reject);
      });
      if (!step) continue;
      next = undefined;
      if (step.done) ended = true;
      else yield step.value;
    }
  }
}

/** Counts the bytes at the start of data that belong to a UTF-8 character which began before it. */
function restOfCharacter(data: Uint8Array): number {
  let n = 0;
  while (n < 3 && ((data[n] ?? 0) & 0xc0) === 0x80) n++;
  return n;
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
