import type { Socket } from "node:net";
import { create } from "@bufbuild/protobuf";
import { type Argv, Command, type ExecResult, type SpawnOptions, type WaitOptions } from "./command.js";
import { type CallOptions, type Connection, only, type Request, type Response, required } from "./connection.js";
import { CordonError, invalid } from "./errors.js";
import { checkOptions, duration } from "./fields.js";
import type { Event } from "./gen/cordon/v1/event_pb.js";
import type { FileInfo } from "./gen/cordon/v1/files_pb.js";
import { type Isolation, IsolationReason, IsolationSchema, IsolationStatus } from "./gen/cordon/v1/isolation_pb.js";
import type { Counters } from "./gen/cordon/v1/network_pb.js";
import type { Sandbox as SandboxRecord } from "./gen/cordon/v1/sandbox_pb.js";
import { chunks, type Data } from "./input.js";

/** Absolute inside the sandbox, or relative to the workspace. Bytes can name what is not UTF-8. */
export type Path = string | Uint8Array;

/** A file at one moment. The workload chose its name, which is not safe to print or to use on the host. */
export interface FileEntry extends Omit<FileInfo, "$typeName" | "$unknown" | "path" | "linkTarget"> {
  path: string;
  pathBytes: Uint8Array;
  linkTarget: string;
}

export interface PolicyChange {
  allow?: string[];
  /** Allow rules to remove. */
  revoke?: string[];
  deny?: string[];
  /** Private ranges that allowed names may lead to. */
  allowPrivate?: string[];
  /** How long the added allow rules last. Default: the sandbox's life. */
  durationMs?: number;
}

export interface EventOptions extends CallOptions {
  /** Wait for new events, until the sandbox's last. */
  follow?: boolean;
  /** The last event that has been seen. */
  after?: Event | undefined;
}

const SPAWN_OPTIONS = ["stdin", "env", "cwd", "timeoutMs", "mergeStderr", "signal"] as const;

/** @internal What a client shares with its handles. */
export interface Link {
  api: Connection;
  reconnectMs: number;
  /** The sandboxes that end with the client, each with its lifeline, which the supervisor closes at their end. */
  tied: Map<string, Socket>;
}

/** A handle on a sandbox, from Client.launch or Client.sandbox. `await using` tears the sandbox down. */
export class Sandbox implements AsyncDisposable {
  readonly #api: Connection;
  readonly #link: Link;

  /** @internal */
  constructor(
    link: Link,
    /** Its id, or whatever was given to Client.sandbox. */
    readonly id: string,
    /** What the supervisor had to say about the spec. */
    readonly notices: readonly string[] = [],
  ) {
    // To some calls, no name means every sandbox.
    if (!id) throw invalid("sandbox", "an id or a name is required");
    this.#api = link.api;
    this.#link = link;
  }

  /** Runs a command to its end. However it ended, that is a result. An abort kills it and its descendants. */
  async exec(argv: Argv, options: SpawnOptions & WaitOptions = {}): Promise<ExecResult> {
    checkOptions(options, ...SPAWN_OPTIONS, "maxOutputBytes");
    await using command = await Command.start(this.#api, this.#link.reconnectMs, this.id, argv, options);
    return await command.wait(options);
  }

  /** Starts a command, to read its output as it comes. */
  async spawn(argv: Argv, options: SpawnOptions = {}): Promise<Command> {
    checkOptions(options, ...SPAWN_OPTIONS);
    return Command.start(this.#api, this.#link.reconnectMs, this.id, argv, options);
  }

  /** Reads the whole of a regular file. */
  async readFile(path: Path, options?: CallOptions): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.streamFile(path, options)) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  /** Reads a regular file in pieces. */
  async *streamFile(path: Path, options?: CallOptions): AsyncGenerator<Uint8Array, void> {
    for await (const { response } of this.#api.stream("readFile", [this.#at(path)], options)) {
      if (response.case === "data") yield response.value;
    }
  }

  /** Replaces a file in one step, or not at all, and makes its missing directories. */
  async writeFile(path: Path, data: Data, options: CallOptions & { mode?: number } = {}): Promise<FileEntry> {
    checkOptions(options, "mode", "signal");
    const start = { ...this.#at(path), mode: options.mode };
    const pieces = chunks(data);
    async function* requests(): AsyncGenerator<Request<"writeFile">> {
      yield { request: { case: "start", value: start } };
      for await (const value of pieces) yield { request: { case: "data", value } };
      yield { request: { case: "end", value: {} } };
    }
    return entry(required((await only(this.#api.stream("writeFile", requests(), options))).info));
  }

  /** Yields the regular files at any depth, in no order; with allTypes, directories and links too. */
  async *listFiles(path: Path = ".", options: CallOptions & { allTypes?: boolean } = {}): AsyncGenerator<FileEntry> {
    checkOptions(options, "allTypes", "signal");
    const request = { ...this.#at(path), allTypes: options.allTypes };
    for await (const { files } of this.#api.stream("listFiles", [request], options)) yield* files.map(entry);
  }

  /** Changes the network rules in one step. When it returns, connections that they forbid have been cut. */
  async updatePolicy(change: PolicyChange, options?: CallOptions): Promise<Response<"updatePolicy">> {
    const { durationMs, ...rules } = change;
    const lasting = durationMs === undefined ? {} : { duration: duration(durationMs) };
    return this.#api.call("updatePolicy", { ...rules, ...lasting, sandbox: this.id }, options);
  }

  /** Reads the traffic with each host, and what was refused. */
  async counters(options?: CallOptions): Promise<Counters> {
    return required((await this.#api.call("getCounters", { sandbox: this.id }, options)).counters);
  }

  /** Yields the events that are still kept, oldest first. */
  async *events(options: EventOptions = {}): AsyncGenerator<Event, void> {
    checkOptions(options, "follow", "after", "signal");
    const { follow, after } = options;
    const request = { sandbox: this.id, follow, after: after && { [after.sandboxId]: after.sequence } };
    for await (const { event } of this.#api.stream("watchEvents", [request], options)) yield required(event);
  }

  /** Reads the confinement back from the kernel. If the supervisor cannot be asked, the status is UNKNOWN. */
  async isolation(options?: CallOptions): Promise<Isolation> {
    try {
      return required((await this.#api.call("getIsolation", { sandbox: this.id }, options)).isolation);
    } catch (error) {
      if (!(error instanceof CordonError)) throw error;
      const { message } = error;
      return create(IsolationSchema, { status: IsolationStatus.UNKNOWN, reason: IsolationReason.UNREACHABLE, message });
    }
  }

  /** Returns the supervisor's record: the state, the spec and the rules in force. */
  async get(options?: CallOptions): Promise<SandboxRecord> {
    return required((await this.#api.call("get", { sandbox: this.id }, options)).sandbox);
  }

  /** Kills everything in the sandbox and removes it. Returns the final record and counters, and may be repeated. */
  async teardown(options?: CallOptions): Promise<Response<"teardown">> {
    const final = await this.#api.call("teardown", { sandbox: this.id }, options);
    this.#link.tied.delete(required(final.sandbox).id);
    return final;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.teardown().catch((error) => {
      // It ended so long ago that its record has gone too.
      if (error.reason !== "SANDBOX_NOT_FOUND") throw error;
    });
  }

  #at(path: Path) {
    return { sandbox: this.id, path: Buffer.from(path) };
  }
}

function entry({ $typeName, $unknown, path, linkTarget, ...rest }: FileInfo): FileEntry {
  return { ...rest, path: `${Buffer.from(path)}`, pathBytes: path, linkTarget: `${Buffer.from(linkTarget)}` };
}
