import { connect, type Socket } from "node:net";
import { type DescMessage, fromBinary, type MessageShape, toBinary } from "@bufbuild/protobuf";
import { Client, type ClientDuplexStream, connectivityState, credentials } from "@grpc/grpc-js";
import { translate } from "./errors.js";
import { build, type Init } from "./fields.js";
import { SupervisorService } from "./gen/cordon/v1/supervisor_pb.js";

type Methods = typeof SupervisorService.method;
/** The name of one of the API's calls, such as "getCounters". */
export type Method = keyof Methods;
export type Request<M extends Method> = Init<Methods[M]["input"]>;
export type Response<M extends Method> = MessageShape<Methods[M]["output"]>;

export interface CallOptions {
  /** Cancels the call, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
}

/** The whole API, typed by the generated messages. */
export class Connection {
  readonly #grpc: Client;
  readonly #closed = new AbortController();
  readonly #calls = new Set<(reason: unknown) => void>();

  constructor(readonly socket: string) {
    this.#grpc = new Client(`unix:${socket}`, credentials.createInsecure(), {
      "grpc.enable_http_proxy": 0,
      "grpc.enable_retries": 0,
      // Sandboxes can be tied to the connection, so it is neither shared nor closed when idle.
      "grpc.use_local_subchannel_pool": 1,
      "grpc.client_idle_timeout_ms": 2 ** 31 - 1,
      "grpc.initial_reconnect_backoff_ms": 20,
      "grpc.max_reconnect_backoff_ms": 500,
      "grpc.max_receive_message_length": 40 << 20,
    });
  }

  /** Makes a call that has one request and one response. */
  async call<M extends Method>(method: M, request: Request<M>, options?: CallOptions): Promise<Response<M>> {
    return only(this.stream(method, [request], options));
  }

  /** Makes a call of any kind. It is cancelled if the requests throw, or if the iteration is left early. */
  async *stream<M extends Method>(
    method: M,
    requests: Iterable<Request<M>> | AsyncIterable<Request<M>>,
    { signal }: CallOptions = {},
  ): AsyncGenerator<Response<M>, void> {
    signal?.throwIfAborted();
    this.#closed.signal.throwIfAborted();
    const { name, input, output } = SupervisorService.method[method];
    // On the wire, every kind of call is a pair of streams.
    const call = this.#grpc.makeBidiStreamRequest<Buffer, Buffer>(`/${SupervisorService.typeName}/${name}`, same, same);
    // The iteration below sees errors, but one also follows a cancellation after it.
    call.on("error", () => {});
    let failure: { reason: unknown } | undefined;
    const fail = (reason: unknown) => {
      failure ??= { reason };
      call.cancel();
    };
    const abort = () => fail(signal?.reason);
    signal?.addEventListener("abort", abort);
    this.#calls.add(fail);
    send(call, input, requests).catch(fail);
    try {
      for await (const message of call) {
        if (failure) break;
        yield fromBinary(output, message) as Response<M>;
      }
    } catch (error) {
      failure ??= { reason: translate(error, this.socket) };
    } finally {
      signal?.removeEventListener("abort", abort);
      this.#calls.delete(fail);
      call.cancel();
    }
    if (failure) throw failure.reason;
  }

  /** @internal Keeps reconnecting until close, and says each time that it has. */
  stayConnected(onConnected: () => void): void {
    if (this.#closed.signal.aborted) return;
    const channel = this.#grpc.getChannel();
    const state = channel.getConnectivityState(true);
    if (state === connectivityState.READY) onConnected();
    channel.watchConnectivityState(state, Infinity, () => this.stayConnected(onConnected));
  }

  /**
   * @internal Opens a lifeline: a silent connection that outlasts a restart, and has the next supervisor wait for
   * this client until it is destroyed. If that fails, there is only the supervisor's grace period.
   */
  async lifeline(sandbox: string, subject: string, signal?: AbortSignal): Promise<Socket> {
    const line = connect({ path: this.socket });
    const end = () => line.destroy();
    if (this.#closed.signal.aborted || signal?.aborted) return end();
    this.#calls.add(end);
    signal?.addEventListener("abort", end);
    line.on("error", end).once("close", () => {
      this.#calls.delete(end);
      signal?.removeEventListener("abort", end);
    });
    line.write(`LIFELINE ${sandbox} ${subject}\n`);
    await new Promise((answered) => line.on("data", answered).once("close", answered));
    return line.unref();
  }

  /** @internal Has close call end, unless the function returned has been called by then. */
  onClose(end: () => void): () => void {
    this.#calls.add(end);
    if (this.#closed.signal.aborted) queueMicrotask(end);
    return () => this.#calls.delete(end);
  }

  /** Cancels the calls in progress and disconnects. */
  close(): void {
    this.#closed.abort(new Error("the Cordon client is closed"));
    for (const fail of this.#calls) fail(this.#closed.signal.reason);
    this.#grpc.close();
  }
}

const same = (message: Buffer) => message;

async function send(
  call: ClientDuplexStream<Buffer, Buffer>,
  schema: DescMessage,
  requests: Iterable<object> | AsyncIterable<object>,
): Promise<void> {
  let over = false;
  let wake = () => {};
  call.on("drain", () => wake());
  call.on("status", () => {
    over = true;
    wake();
  });
  for await (const request of requests) {
    if (over) return;
    const bytes = toBinary(schema, build(schema, request));
    if (!call.write(Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length))) {
      await new Promise<void>((resolve) => {
        wake = resolve;
      });
    }
  }
  if (!over) call.end();
}

/** Returns the one response of a call, once the call has succeeded. */
export async function only<T>(responses: AsyncIterable<T>): Promise<T> {
  let last: T | undefined;
  for await (const response of responses) last = response;
  return required(last);
}

/** Narrows a message that the API always sends. */
export function required<T>(message: T | undefined): T {
  if (message === undefined) throw new Error("the supervisor's response is incomplete");
  return message;
}
