// Sizes and durations as people write them. The notation is that of supctl and of spec files.
import type { Duration } from "@bufbuild/protobuf/wkt";

const MAX = (1n << 63n) - 1n;
const NANOS: Record<string, bigint> = {
  ns: 1n,
  us: 1_000n,
  µs: 1_000n,
  ms: 1_000_000n,
  s: 1_000_000_000n,
  m: 60_000_000_000n,
  h: 3_600_000_000_000n,
};

/** Multiplies a decimal number. It rounds up, since 0 would mean no limit. */
function scale(number: string, unit: bigint): bigint {
  const [whole = "", fraction = ""] = number.split(".");
  const divisor = 10n ** BigInt(fraction.length);
  return (BigInt(whole + fraction) * unit + divisor - 1n) / divisor;
}

/** Reads a number of bytes. KB and its like are powers of 1000; KiB, Ki and K are powers of 1024. */
export function parseSize(text: string): bigint {
  const [, number, prefix, suffix] =
    /^(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(b|ib?)?|b)?$/.exec(text.trim().toLowerCase()) ?? [];
  if (!number || (!prefix && number.includes("."))) {
    throw new RangeError(`want a size such as 512MiB, 512MB or 1.5GiB, not ${JSON.stringify(text)}`);
  }
  const size = scale(number, (suffix === "b" ? 1000n : 1024n) ** BigInt(prefix ? "kmgt".indexOf(prefix) + 1 : 0));
  if (size > MAX) throw new RangeError(`the size ${JSON.stringify(text)} is too large`);
  return size;
}

/** Reads a duration such as "90s" or "1h30m", in nanoseconds. */
function parseNanos(text: string): bigint {
  const compact = text.replaceAll(" ", "");
  let [nanos, length] = [0n, 0];
  for (const [part, number = "", unit = ""] of compact.matchAll(/(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h)/gy)) {
    nanos += scale(number, NANOS[unit] ?? 0n);
    length += part.length;
  }
  if ((length === 0 || length < compact.length || nanos > MAX) && compact !== "0") {
    throw new RangeError(`want a duration with a unit, such as 30s, 10m or 1h30m, not ${JSON.stringify(text)}`);
  }
  return nanos;
}

type Seconds = Pick<Duration, "seconds" | "nanos">;

function fromNanos(nanos: bigint): Seconds {
  return { seconds: nanos / 1_000_000_000n, nanos: Number(nanos % 1_000_000_000n) };
}

/** Reads a duration such as "90s" or "1h30m". */
export function parseDuration(text: string): Seconds {
  return fromNanos(parseNanos(text));
}

/** Converts milliseconds for the API's Duration fields. */
export function duration(ms: number): Seconds {
  if (!(ms > 0 && Number.isFinite(ms))) throw new RangeError(`want a number of milliseconds above 0, not ${ms}`);
  return fromNanos(BigInt(Math.ceil(ms * 1e6)));
}
