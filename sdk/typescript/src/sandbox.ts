import type { Socket } from "node:net";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type Argv,
  Command,
  type CommandOptions,
  describe,
  type ExecResult,
  type Site,
  type SpawnOptions,
  type WaitOptions,
} from "./command.js";
import { type CallOptions, type Connection, only, type Request, type Response, required } from "./connection.js";
import { DetachedCommand } from "./detached.js";
import { CordonError, invalid } from "./errors.js";
import { build, checkOptions, type Init } from "./fields.js";
import { Forward, type ForwardOptions } from "./forward.js";
import type { Change } from "./gen/cordon/v1/changes_pb.js";
import type { CommandInfo } from "./gen/cordon/v1/command_pb.js";
import type { Event } from "./gen/cordon/v1/event_pb.js";
import type { FileEventType, FileInfo } from "./gen/cordon/v1/files_pb.js";
import { type Isolation, IsolationReason, IsolationSchema, IsolationStatus } from "./gen/cordon/v1/isolation_pb.js";
import type { Counters } from "./gen/cordon/v1/network_pb.js";
import {
  type LifetimeSchema,
  type Sandbox as SandboxRecord,
  SandboxState,
  SpecSchema,
} from "./gen/cordon/v1/sandbox_pb.js";
import type { Snapshot } from "./gen/cordon/v1/snapshot_pb.js";
import { UpdatePolicyRequestSchema, UpdatePolicyResponseSchema } from "./gen/cordon/v1/supervisor_pb.js";
import { chunks, type Data } from "./input.js";
import { type HostSecret, readAgain, refuseEnvSources, type Secret } from "./secrets.js";
import type { Supctl } from "./supctl.js";
import { duration } from "./units.js";

/** Absolute inside the sandbox, or relative to the workspace. Bytes can name what is not UTF-8. */
export type Path = string | Uint8Array;

/** A file at one moment. The workload chose its name, which is not safe to print or to use on the host. */
export interface FileEntry extends Omit<FileInfo, "$typeName" | "$unknown" | "path" | "linkTarget"> {
  path: string;
  pathBytes: Uint8Array;
  linkTarget: string;
}

export interface FileOptions extends CallOptions {
  /** USER or USER:GROUP to act as, where commands are root. A relative path then starts at that user's home. */
  user?: string | undefined;
}

export interface ReadOptions extends FileOptions {
  /** The first byte wanted. */
  offset?: number | undefined;
  /** The most bytes wanted, at least 1. Default: all the rest. */
  length?: number | undefined;
}

export interface ChangeOptions extends FileOptions {
  /** The permission bits. */
  mode?: number | undefined;
  /** USER, USER:GROUP or :GROUP. To give a file away, user must be root. */
  owner?: string | undefined;
}

export interface WriteOptions extends ChangeOptions {
  /** Extended attributes, named without their prefix "user.". */
  attributes?: Record<string, Uint8Array> | undefined;
}

export interface ListOptions extends FileOptions {
  /** Also yield directories, links and special files. */
  allTypes?: boolean | undefined;
  /** How many levels to list, at least 1. Default: all. */
  depth?: number | undefined;
}

/** A change in a watched directory. */
export interface FileEvent {
  type: FileEventType;
  /** Relative to that directory. */
  name: string;
  /** The file shortly afterwards, unless it had gone. */
  entry: FileEntry | undefined;
}

/** Labels and annotations to set. */
export interface Metadata {
  labels?: Record<string, string> | undefined;
  annotations?: Record<string, string> | undefined;
}

/** Keys that it does not name stay as they are. */
export interface MetadataChange extends Metadata {
  removeLabels?: string[] | undefined;
  removeAnnotations?: string[] | undefined;
}

export interface SandboxChange extends MetadataChange {
  /** Replaces the whole lifetime, but for endsWithClient. Default: it stays as it is. */
  lifetime?: Init<typeof LifetimeSchema> | undefined;
}

export interface PolicyChange {
  /** Make allow, deny, allowPrivate and secrets the whole policy. Logins, git remotes and the operator's stay. */
  replace?: boolean;
  /** With replace. Default: the mode stays. */
  mode?: "allowlist" | "public";
  allow?: string[];
  /** Allow rules to remove. */
  revoke?: string[];
  deny?: string[];
  /** Private ranges that allowed names may lead to. */
  allowPrivate?: string[];
  /** How long the added allow rules last. Default: the sandbox's life. */
  durationMs?: number;
  /** Secrets to add, with their hosts, for commands that start afterwards. */
  secrets?: HostSecret[];
  /** Patterns of branches that git may push to, such as "agent/*". */
  gitPush?: string[];
  /** As in LaunchOptions, for the remotes that this change reaches. Default: as at the launch, or else with gitPush. */
  gitCredentials?: boolean;
}

export interface ReviewOptions extends CallOptions {
  /** Only the changes at or beneath these, which are relative to the workspace. Not empty. Default: all. */
  paths?: readonly string[] | undefined;
  /** The absolute path of a host directory to use in place of the workspace. */
  to?: string | undefined;
}

export interface DiffOptions extends ReviewOptions {
  /** Fill in each change's patch. */
  patch?: boolean | undefined;
}

export interface ApplyOptions extends ReviewOptions {
  /** From a diff. If the changes are no longer those, nothing is written, and the error is CONFLICT. */
  digest?: string | undefined;
  /** Overwrite what the host has changed meanwhile. Default: the error is CONFLICT. */
  force?: boolean | undefined;
}

export interface EventOptions extends CallOptions {
  /** Wait for new events, until the sandbox's last. */
  follow?: boolean;
  /** The last event that has been seen. */
  after?: Event | undefined;
}

export interface StartOptions extends MemoryOptions {
  /** The sources of secrets and routes, by name. Default: one from a file or from secretFromEnv is read again. */
  secrets?: Record<string, Secret> | undefined;
  /** As in LaunchOptions. Default: as at the launch, or else with network.gitPush. */
  gitCredentials?: boolean | undefined;
  /** A lifetime in place of the sandbox's. */
  lifetime?: SandboxChange["lifetime"];
}

export interface ForkOptions extends StartOptions {
  /** How the forks' labels and annotations differ from the sandbox's. */
  metadata?: MetadataChange | undefined;
}

export interface MemoryOptions extends CallOptions {
  /** Leave out the processes of a gVisor sandbox. Default: they are saved, and go on. */
  filesOnly?: boolean | undefined;
}

const COMMAND_OPTIONS = ["env", "cwd", "timeoutMs", "user", "mergeStderr", "terminal", "signal"] as const;

/** @internal What a client shares with its handles. */
export interface Link {
  api: Connection;
  reconnectMs: number;
  supctl: Supctl;
  /** The sandboxes that end with the client, each with its lifeline, which the supervisor closes at their end. */
  tied: Map<string, Socket>;
}

/** A handle on a sandbox, from a Client or from fork. `await using` tears it down, or stops it if it is kept. */
export class Sandbox implements AsyncDisposable {
  readonly #api: Connection;
  readonly #link: Link;
  readonly #site: Site;
  readonly #gitCredentials: boolean | undefined;
  readonly #forwards: Forward[] = [];
  /** What supctl and the supervisor have had to say: about the spec, and after an end, about commits and changes. */
  readonly notices: readonly string[];

  /** @internal */
  constructor(
    link: Link,
    /** Its id, or whatever was given to Client.sandbox. */
    readonly id: string,
    notices: readonly string[] = [],
    gitCredentials?: boolean,
  ) {
    // To some calls, no name means every sandbox.
    if (!id) throw invalid("sandbox", "an id or a name is required");
    this.#api = link.api;
    this.#link = link;
    this.#site = { api: link.api, reconnectMs: link.reconnectMs, sandbox: id };
    this.#gitCredentials = gitCredentials;
    this.notices = [...notices];
  }

  /** Runs a command to its end. However it ended, that is a result. An abort kills it and its descendants. */
  async exec(argv: Argv, options: Omit<SpawnOptions, "openStdin"> & WaitOptions = {}): Promise<ExecResult> {
    checkOptions(options, ...COMMAND_OPTIONS, "stdin", "maxOutputBytes");
    await using command = await Command.start(this.#site, argv, { ...options, openStdin: false });
    return await command.wait(options);
  }

  /** Starts a command, to read its output as it comes. */
  async spawn(argv: Argv, options: SpawnOptions = {}): Promise<Command> {
    checkOptions(options, ...COMMAND_OPTIONS, "stdin", "openStdin");
    return Command.start(this.#site, argv, options);
  }

  /** Starts a command that outlives this client. If it could not start, waiting for it says why. */
  async spawnDetached(argv: Argv, options: CommandOptions = {}): Promise<DetachedCommand> {
    checkOptions(options, ...COMMAND_OPTIONS, "openStdin");
    const request = { sandbox: this.id, command: describe(argv, options), openStdin: options.openStdin };
    return this.command(required((await this.#api.call("startCommand", request, options)).command).id);
  }

  /** Returns a handle on a detached command that exists. It makes no call. */
  command(id: string): DetachedCommand {
    return new DetachedCommand(this.#site, id);
  }

  /** Lists the sandbox's commands, oldest first. One that has ended has a result. */
  async commands(options?: CallOptions): Promise<CommandInfo[]> {
    return (await this.#api.call("listCommands", { sandbox: this.id }, options)).commands;
  }

  /** Makes a port on the sandbox's loopback reachable here, until close, stop, teardown or the client's close. */
  async forward(port: number, options: ForwardOptions = {}): Promise<Forward> {
    checkOptions(options, "host", "localPort", "onError");
    // By id, since a later sandbox may take the name.
    const forward = await Forward.listen(this.#api, (await this.get()).id, port, options);
    this.#forwards.push(forward);
    return forward;
  }

  /** Reads a regular file. */
  async readFile(path: Path, options?: ReadOptions): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.streamFile(path, options)) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  /** Reads a regular file in pieces. */
  async *streamFile(path: Path, options: ReadOptions = {}): AsyncGenerator<Uint8Array, void> {
    checkOptions(options, "offset", "length", "user", "signal");
    const range = { offset: BigInt(options.offset ?? 0), length: BigInt(positive("length", options.length)) };
    for await (const { response } of this.#api.stream(
      "readFile",
      [{ ...this.#at(path, options), ...range }],
      options,
    )) {
      if (response.case === "data") yield response.value;
    }
  }

  /** Replaces a file in one step, or not at all, and makes its missing directories. */
  async writeFile(path: Path, data: Data, options: WriteOptions = {}): Promise<FileEntry> {
    checkOptions(options, "mode", "owner", "attributes", "user", "signal");
    const { mode, owner, attributes } = options;
    const start = { ...this.#at(path, options), mode, owner, attributes };
    const pieces = chunks(data);
    async function* requests(): AsyncGenerator<Request<"writeFile">> {
      yield { request: { case: "start", value: start } };
      for await (const value of pieces) yield { request: { case: "data", value } };
      yield { request: { case: "end", value: {} } };
    }
    return entry(required((await only(this.#api.stream("writeFile", requests(), options))).info));
  }

  /** Yields the regular files at any depth, in no order; with allTypes, directories and links too. */
  async *listFiles(path: Path = ".", options: ListOptions = {}): AsyncGenerator<FileEntry> {
    checkOptions(options, "allTypes", "depth", "user", "signal");
    const request = { ...this.#at(path, options), allTypes: options.allTypes, depth: positive("depth", options.depth) };
    for await (const { files } of this.#api.stream("listFiles", [request], options)) yield* files.map(entry);
  }

  /** Describes what a path leads to, or with noFollow a link there. */
  async stat(path: Path, options: FileOptions & { noFollow?: boolean } = {}): Promise<FileEntry> {
    checkOptions(options, "noFollow", "user", "signal");
    const request = { ...this.#at(path, options), noFollow: options.noFollow };
    return entry(required((await this.#api.call("stat", request, options)).info));
  }

  /** Removes a file, a link or an empty directory; with recursive, also one that holds more. */
  async remove(path: Path, options: FileOptions & { recursive?: boolean } = {}): Promise<void> {
    checkOptions(options, "recursive", "user", "signal");
    await this.#api.call("remove", { ...this.#at(path, options), recursive: options.recursive }, options);
  }

  /** Renames a file or a directory within one mount. */
  async rename(path: Path, newPath: Path, options: FileOptions = {}): Promise<FileEntry> {
    checkOptions(options, "user", "signal");
    const request = { ...this.#at(path, options), newPath: Buffer.from(newPath) };
    return entry(required((await this.#api.call("rename", request, options)).info));
  }

  /** Changes the mode or the owner of what a path leads to. */
  async changeFile(path: Path, options: ChangeOptions): Promise<FileEntry> {
    checkOptions(options, "mode", "owner", "user", "signal");
    const request = { ...this.#at(path, options), mode: options.mode, owner: options.owner };
    return entry(required((await this.#api.call("changeFile", request, options)).info));
  }

  /** Resolves once a directory is being watched. The watch lasts until its iteration is left, or is aborted. */
  async watchFiles(
    path: Path = ".",
    options: FileOptions & { recursive?: boolean } = {},
  ): Promise<AsyncGenerator<FileEvent, void>> {
    checkOptions(options, "recursive", "user", "signal");
    const request = { ...this.#at(path, options), recursive: options.recursive };
    const responses = this.#api.stream("watchFiles", [request], options);
    await responses.next();
    return (async function* () {
      for await (const { events } of responses) {
        for (const { type, name, info } of events)
          yield { type, name: `${Buffer.from(name)}`, entry: info && entry(info) };
      }
    })();
  }

  /** Changes the network rules in one step. When it returns, connections that they forbid have been cut. */
  async updatePolicy(change: PolicyChange, options?: CallOptions): Promise<Response<"updatePolicy">> {
    const { durationMs, gitCredentials = this.#gitCredentials, ...rules } = change;
    const lasting = durationMs === undefined ? {} : { duration: duration(durationMs) };
    const request = build(UpdatePolicyRequestSchema, { ...rules, ...lasting, sandbox: this.id });
    refuseEnvSources(request.secrets, "secrets");
    if (gitCredentials ?? request.gitPush.length > 0) {
      const spec = required((await this.get(options)).spec);
      if (gitCredentials ?? ![...spec.secrets, ...request.secrets].some(({ git }) => git)) {
        const bytes = toBinary(UpdatePolicyRequestSchema, request);
        const { message, notices } = await this.#link.supctl.call(["update-policy"], bytes, spec, options?.signal);
        return { ...fromBinary(UpdatePolicyResponseSchema, message), notices };
      }
    }
    return this.#api.call("updatePolicy", request, options);
  }

  /** Replaces the token of a secret or a route, and returns any notices. With no secret, its file is read again. */
  async rotateSecret(name: string, secret?: Secret, options?: CallOptions): Promise<string[]> {
    const request = { sandbox: this.id, route: name, secret } as Request<"rotateSecret">;
    return (await this.#api.call("rotateSecret", request, options)).notices;
  }

  /** Lists the held files, or the changes to a copy-on-write workspace. It also works after teardown. */
  async diff(options: DiffOptions = {}): Promise<Response<"diffChanges">> {
    checkOptions(options, "paths", "to", "patch", "signal");
    const changes: Change[] = [];
    let last: Response<"diffChanges"> | undefined;
    for await (last of this.#api.stream("diffChanges", [this.#review(options)], options)) {
      for (const change of last.changes) changes.push(change);
    }
    return { ...required(last), changes };
  }

  /** Writes those changes to the host. Everything is checked before anything is written. */
  async apply(options: ApplyOptions = {}): Promise<Response<"applyChanges">> {
    checkOptions(options, "paths", "to", "digest", "force", "signal");
    return this.#api.call("applyChanges", this.#review(options), options);
  }

  /** Drops the changes of a sandbox that has ended, for good. */
  async discard(options?: CallOptions): Promise<void> {
    await this.#api.call("discardChanges", { sandbox: this.id }, options);
  }

  /** Hands the sandbox's commits to the host's repository, as teardown does, and says what has arrived. */
  async exportGit(options?: CallOptions): Promise<Response<"exportGit">> {
    return this.#api.call("exportGit", { sandbox: this.id }, options);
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

  /** Changes the labels, annotations and lifetime in one step, and returns the record. */
  async update({ lifetime, ...metadata }: SandboxChange, options?: CallOptions): Promise<SandboxRecord> {
    const request = { sandbox: this.id, metadata, lifetime } as Request<"updateSandbox">;
    return required((await this.#api.call("updateSandbox", request, options)).sandbox);
  }

  /** Freezes the sandbox's commands, and refuses new ones until resume. */
  async pause(options?: CallOptions): Promise<void> {
    await this.#api.call("pause", { sandbox: this.id }, options);
  }

  /** Undoes pause. If the end time has passed, give the sandbox another lifetime first. */
  async resume(options?: CallOptions): Promise<void> {
    await this.#api.call("resume", { sandbox: this.id }, options);
  }

  /** Ends a kept sandbox's run, and leaves its files. Its processes get SIGTERM, and 10 s. It may be repeated. */
  async stop(options?: MemoryOptions): Promise<Response<"stopSandbox">> {
    const request = { sandbox: this.id, filesOnly: options?.filesOnly ?? false };
    const stopped = await this.#api.call("stopSandbox", request, options);
    this.#ended(required(stopped.sandbox));
    return stopped;
  }

  /** Starts a stopped sandbox again, and returns its record. It does nothing to one that is running. */
  async start(options: StartOptions = {}): Promise<SandboxRecord> {
    const { lifetime, ...others } = options;
    const request = {
      ...(await this.#withSecrets(others)),
      lifetime,
      filesOnly: options.filesOnly,
    } as Request<"startSandbox">;
    const record = required((await this.#api.call("startSandbox", request, options)).sandbox);
    this.#note(record.notices);
    return record;
  }

  /**
   * Launches copies with the files and the rules that the sandbox has at one instant: all of them, or none. It needs
   * keep or diskBytes, and the forks of a kept one are kept. They get its secrets, or if it is stopped, start's.
   */
  async fork(count = 1, options: ForkOptions = {}): Promise<Sandbox[]> {
    // To the API, no count means one.
    if (!(count >= 1)) throw invalid("count", `want a number that is at least 1, not ${count}`);
    const { lifetime, metadata, ...others } = options;
    const { filesOnly } = options;
    const request = { ...(await this.#withSecrets(others)), count, lifetime, metadata, filesOnly } as Request<"fork">;
    const { sandboxes } = await this.#api.call("fork", request, options);
    return sandboxes.map(({ id, notices }) => new Sandbox(this.#link, id, notices, this.#gitCredentials));
  }

  /** Stores the sandbox's own files, as they are at one instant. It needs keep or diskBytes. */
  async saveSnapshot(name: string, options: MemoryOptions & Metadata = {}): Promise<Snapshot> {
    checkOptions(options, "labels", "annotations", "filesOnly", "signal");
    const { labels, annotations, filesOnly } = options;
    const request = { sandbox: this.id, name, labels, annotations, filesOnly };
    return required((await this.#api.call("saveSnapshot", request, options)).snapshot);
  }

  /**
   * Kills everything in the sandbox and removes it, with its disk even if it is kept. Returns the final record and
   * counters, and may be repeated.
   */
  async teardown(options?: CallOptions): Promise<Response<"teardown">> {
    this.#closeForwards();
    const final = await this.#api.call("teardown", { sandbox: this.id }, options);
    this.#ended(required(final.sandbox));
    return final;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#closeForwards();
    try {
      // By id, since a kept sandbox may take the name meanwhile.
      const { id, spec } = await this.get();
      const { sandbox } = required(spec).keep
        ? await this.#api.call("stopSandbox", { sandbox: id, filesOnly: true })
        : await this.#api.call("teardown", { sandbox: id });
      this.#ended(required(sandbox));
    } catch (error) {
      // It has been torn down, perhaps so long ago that its record has gone too.
      const { reason } = error as CordonError;
      if (reason !== "SANDBOX_NOT_RUNNING" && reason !== "SANDBOX_NOT_FOUND") throw error;
    }
  }

  /** Returns a request with the sandbox's id, and the secrets that the supervisor does not have. */
  async #withSecrets(options: StartOptions) {
    checkOptions(options, "secrets", "gitCredentials", "filesOnly", "signal");
    const { secrets: given = {}, gitCredentials = this.#gitCredentials, signal } = options;
    const record = await this.get(options);
    // One that is ending will have stopped by the time that it is started.
    if (record.state !== SandboxState.STOPPED && record.state !== SandboxState.ENDING) {
      return { sandbox: record.id, secrets: given };
    }
    const spec = required(record.spec);
    const request = { sandbox: record.id, secrets: readAgain(spec, given) };
    const lacking = spec.secrets
      .filter(
        ({ name, git, secret }) => git && secret?.source.case === "value" && !Object.hasOwn(request.secrets, name),
      )
      .map(({ name }) => name);
    if (lacking.length === 0 || !(gitCredentials ?? spec.network?.gitPush.length)) return request;
    const bytes = toBinary(SpecSchema, { ...spec, secrets: [] });
    const { message, notices } = await this.#link.supctl.call(["spec", "--git-credentials=true"], bytes, spec, signal);
    this.#note(notices);
    return {
      ...request,
      remotes: fromBinary(SpecSchema, message).secrets.filter(({ name }) => lacking.includes(name)),
    };
  }

  #closeForwards(): void {
    for (const forward of this.#forwards.splice(0)) forward.close();
  }

  #ended({ id, notices }: SandboxRecord): void {
    this.#closeForwards();
    this.#link.tied.delete(id);
    this.#note(notices);
  }

  #note(notices: string[]): void {
    (this.notices as string[]).push(...notices.filter((notice) => !this.notices.includes(notice)));
  }

  #review<Options extends ReviewOptions>({ signal, ...request }: Options) {
    // To the API, no paths means all of them.
    if (request.paths?.length === 0) throw invalid("paths", "want at least one path; for all changes, leave it out");
    return { ...request, sandbox: this.id };
  }

  #at(path: Path, { user }: FileOptions) {
    return { sandbox: this.id, path: Buffer.from(path), user };
  }
}

/** Returns 0 for no limit, as the API has it, and so refuses a limit of 0. */
function positive(name: string, limit: number | undefined): number {
  if (limit !== undefined && !(limit >= 1)) throw invalid(name, `want a number that is at least 1, not ${limit}`);
  return limit ?? 0;
}

function entry({ $typeName, $unknown, path, linkTarget, ...rest }: FileInfo): FileEntry {
  return { ...rest, path: `${Buffer.from(path)}`, pathBytes: path, linkTarget: `${Buffer.from(linkTarget)}` };
}
