import { Readable } from "node:stream";

/** Text, which is sent as UTF-8; bytes; or pieces of either, such as a Readable gives. */
export type Data = string | Uint8Array | Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>;

const CHUNK_BYTES = 128 << 10;
/** How much input can be on its way when a supervisor stops. */
const KEPT_BYTES = 4 << 20;

/** Yields data in pieces that fit a request. */
export function chunks(data: Data): AsyncGenerator<Uint8Array, void> {
  // A stream can fail before it is read, which with no listener ends the process. Reading it throws the error.
  if (data instanceof Readable) data.on("error", () => {});
  return split(data);
}

async function* split(data: Data): AsyncGenerator<Uint8Array, void> {
  for await (const piece of typeof data === "string" || data instanceof Uint8Array ? [data] : data) {
    const bytes = typeof piece === "string" ? Buffer.from(piece) : piece;
    if (!(bytes instanceof Uint8Array)) throw new TypeError(`want text or bytes, not ${typeof piece}`);
    // Copied, since a source may use its buffer again.
    for (let at = 0; at < bytes.length; at += CHUNK_BYTES) yield Buffer.from(bytes.subarray(at, at + CHUNK_BYTES));
  }
}

/** A command's input, which a resumed call reads again from where the command had got to. */
export class Input {
  readonly #source: AsyncGenerator<Uint8Array, void>;
  readonly #kept: { offset: number; data: Uint8Array }[] = [];
  #length = 0;
  #ended = false;
  /** Shared, because the call that broke may still be waiting for the source. */
  #reading: Promise<void> | undefined;

  constructor(data: Data) {
    this.#source = chunks(data);
  }

  /** How many bytes have been read from the source. */
  get length(): number {
    return this.#length;
  }

  async *from(offset: number): AsyncGenerator<Uint8Array, void> {
    while (offset < this.#length || !this.#ended) {
      if (offset >= this.#length) {
        this.#reading ??= this.#read();
        await this.#reading;
        continue;
      }
      const chunk = this.#kept.findLast((kept) => kept.offset <= offset);
      if (!chunk) throw new Error("the command's input cannot be sent again from where it broke off");
      yield chunk.data.subarray(offset - chunk.offset);
      offset = chunk.offset + chunk.data.length;
    }
  }

  /** Releases the source, once it is not being waited for. */
  close(): void {
    this.#source.return().catch(() => {});
  }

  async #read(): Promise<void> {
    const { done, value } = await this.#source.next();
    this.#reading = undefined;
    if (done) {
      this.#ended = true;
      return;
    }
    this.#kept.push({ offset: this.#length, data: value });
    this.#length += value.length;
    while (this.#length - (this.#kept[1]?.offset ?? this.#length) >= KEPT_BYTES) this.#kept.shift();
  }
}
