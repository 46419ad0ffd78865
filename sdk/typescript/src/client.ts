import type { MessageInitShape } from "@bufbuild/protobuf";
import { type CallOptions, Connection, required } from "./connection.js";
import { checkOptions } from "./fields.js";
import type { Sandbox as SandboxRecord, SpecSchema } from "./gen/cordon/v1/sandbox_pb.js";
import { type Link, Sandbox } from "./sandbox.js";

/** What a sandbox is asked to be. The empty spec has no network and an empty, private workspace. */
export type Spec = MessageInitShape<typeof SpecSchema>;

export interface ClientOptions {
  /** Default: $CORDON_SOCKET, or /run/cordon/supervisor.sock. */
  socket?: string | undefined;
  /** How long a command waits for a supervisor that is restarting. Default: 30,000. */
  reconnectMs?: number | undefined;
}

/** A connection to a supervisor, which is made at the first call. It does not keep the process alive. */
export class Client implements Disposable {
  /** Every call of the API, for those that have no method here. */
  readonly api: Connection;
  readonly #link: Link;
  #watching = false;

  constructor(options: ClientOptions = {}) {
    checkOptions(options, "socket", "reconnectMs");
    const { socket, reconnectMs = 30_000 } = options;
    this.api = new Connection(socket || process.env.CORDON_SOCKET || "/run/cordon/supervisor.sock");
    this.#link = { api: this.api, reconnectMs, tied: new Map() };
  }

  /** Builds a sandbox, or fails and leaves nothing. Host paths must be absolute. */
  async launch(spec: Spec = {}, options?: CallOptions): Promise<Sandbox> {
    const { id, notices } = required((await this.api.call("launch", { spec }, options)).sandbox);
    if (spec.lifetime?.endsWithClient) {
      this.#link.tied.set(id, await this.api.lifeline(id, "sandbox"));
      if (!this.#watching) this.api.stayConnected(() => this.#reclaim());
      this.#watching = true;
    }
    return new Sandbox(this.#link, id, notices);
  }

  /** Returns a handle on a sandbox that exists, given its id, a prefix of that, or its name. It makes no call. */
  sandbox(ref: string): Sandbox {
    return new Sandbox(this.#link, ref);
  }

  /** Lists the caller's live sandboxes that have all of the labels, oldest first. */
  async list(labels: Record<string, string> = {}, options?: CallOptions): Promise<SandboxRecord[]> {
    return (await this.api.call("list", { labels }, options)).sandboxes;
  }

  /** Kills this client's commands, and ends the sandboxes that it launched with lifetime.endsWithClient. */
  close(): void {
    this.api.close();
  }

  [Symbol.dispose](): void {
    this.close();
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
