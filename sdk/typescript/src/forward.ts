import { once } from "node:events";
import { type AddressInfo, createServer, type Server, type Socket } from "node:net";
import type { Connection, Request } from "./connection.js";
import { invalid } from "./errors.js";

export interface ForwardOptions {
  /** The address to listen on. Default: 127.0.0.1. */
  host?: string | undefined;
  /** The port to listen on. Default: a free one. */
  localPort?: number | undefined;
  /** Told why a connection could not be carried, such as PORT_UNREACHABLE. The connection is reset. */
  onError?: ((error: unknown) => void) | undefined;
}

/** A listener in this process, from Sandbox.forward. It carries each connection to a port in the sandbox. */
export class Forward implements Disposable {
  readonly host: string;
  readonly port: number;
  readonly #server: Server;
  readonly #connections = new Set<AbortController>();
  readonly #forget: () => void;

  private constructor(api: Connection, server: Server) {
    ({ address: this.host, port: this.port } = server.address() as AddressInfo);
    this.#server = server;
    this.#forget = api.onClose(() => this.close());
  }

  /** @internal Use Sandbox.forward. */
  static async listen(api: Connection, sandbox: string, port: number, options: ForwardOptions): Promise<Forward> {
    const { host, localPort = 0, onError } = options;
    if (!(Number.isInteger(port) && port >= 1 && port <= 65_535)) throw invalid("port", `want 1 to 65535, not ${port}`);
    // To Node, an empty host means every address.
    const server = createServer({ allowHalfOpen: true, noDelay: true }).listen(localPort, host || "127.0.0.1");
    await once(server, "listening");
    const forward = new Forward(api, server);
    server.on("error", (error) => onError?.(error));
    server.on("connection", async (socket) => {
      const abort = new AbortController();
      forward.#connections.add(abort);
      socket.on("error", () => abort.abort());
      try {
        await relay(api, { sandbox, port }, socket, abort.signal);
        socket.destroySoon();
      } catch (error) {
        // A reset, so that the peer does not take a part of an answer for the whole.
        if (socket.writableEnded) socket.destroy();
        else if (!socket.destroyed) socket.resetAndDestroy();
        if (!abort.signal.aborted) onError?.(error);
      } finally {
        forward.#connections.delete(abort);
      }
    });
    return forward;
  }

  /** Stops listening, and cuts the connections. */
  close(): void {
    this.#forget();
    this.#server.close();
    for (const connection of this.#connections) connection.abort();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}

/** Carries one connection. Each direction ends by itself. */
async function relay(api: Connection, to: { sandbox: string; port: number }, socket: Socket, signal: AbortSignal) {
  async function* requests(): AsyncGenerator<Request<"forward">> {
    yield { request: { case: "start", value: to } };
    for await (const value of socket.iterator({ destroyOnReturn: false })) yield { request: { case: "data", value } };
  }
  for await (const { data, end } of api.stream("forward", requests(), { signal })) {
    if (end) socket.end();
    else if (data.length > 0 && !socket.write(data)) await once(socket, "drain", { signal });
  }
}
