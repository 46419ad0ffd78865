import { fromBinary, toBinary } from "@bufbuild/protobuf";
import { type CallOptions, Connection, required } from "./connection.js";
import { CordonError, DEFAULT_SOCKET, invalid } from "./errors.js";
import { build, checkOptions, type Init } from "./fields.js";
import type { ChangeSet } from "./gen/cordon/v1/changes_pb.js";
import { type Sandbox as SandboxRecord, SpecSchema } from "./gen/cordon/v1/sandbox_pb.js";
import type { Snapshot } from "./gen/cordon/v1/snapshot_pb.js";
import type { Volume } from "./gen/cordon/v1/volume_pb.js";
import { type Link, type MetadataChange, Sandbox } from "./sandbox.js";
import { refuseEnvSources } from "./secrets.js";
import { Supctl } from "./supctl.js";

/** What a sandbox is asked to be. The empty spec has no network and an empty, private workspace. */
export type Spec = Init<typeof SpecSchema>;

export interface FilterOptions extends CallOptions {
  /** Only those with all of these. */
  labels?: Record<string, string> | undefined;
}

export interface VolumeOptions extends CallOptions {
  /** Such as "4GiB". Default: it grows between uses. */
  sizeBytes?: bigint | number | string | undefined;
  labels?: Record<string, string> | undefined;
}

/** What a launch takes from the user's own setup. Each of these runs supctl. */
export interface LaunchOptions extends CallOptions {
  /** Profiles to add to the spec, as supctl's --profile does. What the spec sets wins. */
  profiles?: readonly string[] | undefined;
  /**
   * Let git use the user's credentials, which stay outside, for the workspace's remotes that the sandbox may reach.
   * Default: only with network.gitPush, and if no secret of the spec is a git remote's.
   */
  gitCredentials?: boolean | undefined;
}

export interface RegistryOptions extends CallOptions {
  /** A login to the registry, for this call only. Default: none. */
  credentials?: { username: string; password: string } | undefined;
}

export interface ClientOptions {
  /** Default: $CORDON_SOCKET, or /run/cordon/supervisor.sock. */
  socket?: string | undefined;
  /** How long a command waits for a supervisor that is restarting. Default: 30,000. */
  reconnectMs?: number | undefined;
  /** The supctl to run for profiles and git credentials. Default: the one on the PATH. */
  supctl?: string | undefined;
}

/** A connection to a supervisor, which is made at the first call. It does not keep the process alive. */
export class Client implements Disposable {
  /** Every call of the API, for those that have no method here. */
  readonly api: Connection;
  readonly #link: Link;
  #watching = false;

  constructor(options: ClientOptions = {}) {
    checkOptions(options, "socket", "reconnectMs", "supctl");
    const { socket, reconnectMs = 30_000 } = options;
    this.api = new Connection(socket || process.env.CORDON_SOCKET || DEFAULT_SOCKET);
    this.#link = { api: this.api, reconnectMs, supctl: new Supctl(this.api.socket, options.supctl), tied: new Map() };
  }

  /** Builds a sandbox, or fails and leaves nothing. Host paths must be absolute. */
  async launch(spec: Spec = {}, options: LaunchOptions = {}): Promise<Sandbox> {
    checkOptions(options, "profiles", "gitCredentials", "signal");
    const resolved = await this.#resolve(spec, options);
    const { id, notices } = required((await this.api.call("launch", { spec: resolved.spec }, options)).sandbox);
    if (resolved.spec.lifetime?.endsWithClient) {
      this.#link.tied.set(id, await this.api.lifeline(id, "sandbox"));
      if (!this.#watching) this.api.stayConnected(() => this.#reclaim());
      this.#watching = true;
    }
    return new Sandbox(
      this.#link,
      id,
      [...resolved.notices, ...notices],
      options.gitCredentials ?? (resolved.lends || undefined),
    );
  }

  /** Returns a handle on a sandbox that exists, given its id, a prefix of that, or its name. It makes no call. */
  sandbox(ref: string): Sandbox {
    return new Sandbox(this.#link, ref);
  }

  /** Lists the caller's live and stopped sandboxes that have all of the labels, oldest first. */
  async list(labels: Record<string, string> = {}, options?: CallOptions): Promise<SandboxRecord[]> {
    return (await this.api.call("list", { labels }, options)).sandboxes;
  }

  /** Lists the caller's held files and copy-on-write changes, by sandbox, oldest first. They outlast teardown. */
  async changeSets(options?: CallOptions): Promise<ChangeSet[]> {
    return (await this.api.call("listChangeSets", {}, options)).changeSets;
  }

  /** Makes an empty volume. A spec's `volumes` makes those that do not exist. */
  async createVolume(name: string, options: VolumeOptions = {}): Promise<Volume> {
    checkOptions(options, "sizeBytes", "labels", "signal");
    const request = { name, sizeBytes: options.sizeBytes, labels: options.labels };
    return required((await this.api.call("createVolume", request, options)).volume);
  }

  /** Lists the caller's volumes, by name. */
  async volumes(options: FilterOptions = {}): Promise<Volume[]> {
    checkOptions(options, "labels", "signal");
    return (await this.api.call("listVolumes", { labels: options.labels }, options)).volumes;
  }

  /** Enlarges a volume that no sandbox uses, to a size such as "4GiB". */
  async resizeVolume(name: string, sizeBytes: bigint | number | string, options?: CallOptions): Promise<Volume> {
    return required((await this.api.call("resizeVolume", { name, sizeBytes }, options)).volume);
  }

  /** Deletes a volume that no sandbox uses, with its files. */
  async removeVolume(name: string, options?: CallOptions): Promise<void> {
    await this.api.call("removeVolume", { name }, options);
  }

  /** Lists the caller's snapshots, by name. A spec's `fromSnapshot` starts from one. */
  async snapshots(options: FilterOptions = {}): Promise<Snapshot[]> {
    checkOptions(options, "labels", "signal");
    return (await this.api.call("listSnapshots", { labels: options.labels }, options)).snapshots;
  }

  /** Changes a snapshot's labels and annotations. */
  async updateSnapshot(name: string, metadata: MetadataChange, options?: CallOptions): Promise<Snapshot> {
    return required((await this.api.call("updateSnapshot", { name, metadata }, options)).snapshot);
  }

  /** Deletes a snapshot. What was made from it is unharmed. */
  async removeSnapshot(name: string, options?: CallOptions): Promise<void> {
    await this.api.call("removeSnapshot", { name }, options);
  }

  /** Writes a snapshot to a registry, as REGISTRY/NAME[:TAG], and returns a reference to it by digest. */
  async pushSnapshot(name: string, reference: string, options: RegistryOptions = {}): Promise<string> {
    checkOptions(options, "credentials", "signal");
    const request = { name, reference, credentials: options.credentials };
    return (await this.api.call("pushSnapshot", request, options)).reference;
  }

  /** Fetches a snapshot that was pushed to a registry, and stores it under a name that is not in use. */
  async pullSnapshot(reference: string, name: string, options: RegistryOptions = {}): Promise<Snapshot> {
    checkOptions(options, "credentials", "signal");
    const request = { image: { reference }, refresh: true, credentials: options.credentials };
    let digest = "";
    for await (const { update } of this.api.stream("pullImage", [request], options)) {
      if (update.case === "image") digest = update.value.digest;
    }
    return required((await this.api.call("importSnapshot", { digest, name }, options)).snapshot);
  }

  /** Kills this client's commands, and ends the sandboxes that it launched with lifetime.endsWithClient. */
  close(): void {
    this.api.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  /** Checks a spec, and has supctl add the profiles and git credentials, if any are wanted. */
  async #resolve(given: Spec, { profiles = [], gitCredentials, signal }: LaunchOptions) {
    if (Object.hasOwn(given ?? {}, "profiles")) {
      throw new CordonError("UNKNOWN_FIELD", "spec.profiles: use launch(spec, { profiles })", "spec.profiles");
    }
    if (!Array.isArray(profiles)) throw invalid("profiles", "want an array");
    const spec = build(SpecSchema, given, "spec");
    refuseEnvSources(spec.secrets, "spec.secrets");
    refuseEnvSources(spec.routes, "spec.routes");
    const lends = gitCredentials ?? (Boolean(spec.network?.gitPush.length) && !spec.secrets.some(({ git }) => git));
    if (profiles.length === 0 && !lends) return { spec, notices: [], lends };
    const args = ["spec", `--git-credentials=${lends}`, ...profiles.map((name) => `--profile=${name}`)];
    const { message, notices } = await this.#link.supctl.call(args, toBinary(SpecSchema, spec), spec, signal);
    return { spec: fromBinary(SpecSchema, message), notices, lends };
  }

  /** Ties sandboxes to a new connection. If that fails they end, and their next call says why. */
  async #reclaim(): Promise<void> {
    const { tied } = this.#link;
    for (const sandbox of tied.keys()) {
      const live = await this.api.call("get", { sandbox, reclaim: true }).then(
        (response) => !response.sandbox?.endTime,
        () => false,
      );
      if (live && tied.get(sandbox)?.destroyed) tied.set(sandbox, await this.api.lifeline(sandbox, "sandbox"));
    }
  }
}
