import { type DescField, type DescMessage, ScalarType } from "@bufbuild/protobuf";
import type { Duration } from "@bufbuild/protobuf/wkt";
import { CordonError, invalid } from "./errors.js";

/** Throws for a key that the message does not have. Encoding would drop it, and with it a restriction. */
export function checkFields(schema: DescMessage, value: unknown, path = ""): void {
  if (value === undefined || value === null) return;
  for (const [key, item] of entries(value, path.slice(0, -1))) {
    if (key === "$typeName" || key === "$unknown" || item === undefined) continue;
    const member = schema.members.find(({ localName }) => localName === key);
    if (member?.kind === "field") {
      checkField(member, item, path + key);
    } else if (member?.kind !== "oneof") {
      throw new CordonError("UNKNOWN_FIELD", `${path}${key}: there is no such field`, path + key);
    } else if (item.case !== undefined || Object.keys(item).some((name) => name !== "case" && name !== "value")) {
      const field = member.fields.find(({ localName }) => localName === item.case);
      if (!field) throw invalid(path + key, `want a case of ${member.fields.map((f) => f.localName).join(" or ")}`);
      checkField(field, item.value, path + field.localName);
    }
  }
}

function checkField(field: DescField, value: unknown, path: string): void {
  if (field.fieldKind === "list") {
    if (!Array.isArray(value)) throw invalid(path, "want an array");
    for (const [index, item] of value.entries()) checkValue(field, item, `${path}[${index}]`);
  } else if (field.fieldKind === "map") {
    for (const [key, item] of entries(value, path)) checkValue(field, item, `${path}[${key}]`);
  } else if (value !== undefined && value !== null) {
    checkValue(field, value, path);
  }
}

/** Encoding would convert a value of the wrong type, and make true of "false". */
function checkValue({ message, scalar }: DescField, value: unknown, path: string): void {
  if (message) {
    checkFields(message, value, `${path}.`);
  } else if (scalar === ScalarType.BYTES) {
    if (!(value instanceof Uint8Array)) throw invalid(path, "want a Uint8Array");
  } else {
    const want = scalar === ScalarType.STRING ? "string" : scalar === ScalarType.BOOL ? "boolean" : "number";
    const got = typeof value === "bigint" ? "number" : typeof value;
    if (got !== want) throw invalid(path, `want a ${want}, not ${got}`);
  }
}

/** An array or a Map has entries too, but not those that were meant. */
function entries(value: unknown, path: string) {
  if (typeof value !== "object" || value === null || Symbol.iterator in value) throw invalid(path, "want an object");
  return Object.entries(value);
}

/** Throws for an option that a call does not have, such as timeout for timeoutMs. */
export function checkOptions<T extends object>(options: T, ...known: (keyof T & string)[]): void {
  for (const [key] of entries(options, "options")) {
    if (known.some((name) => name === key)) continue;
    throw new CordonError("UNKNOWN_FIELD", `${key}: there is no such option; want ${known.join(", ")}`, key);
  }
}

/** Converts milliseconds for the API's Duration fields. */
export function duration(ms: number): Pick<Duration, "seconds" | "nanos"> {
  if (!(ms > 0 && Number.isFinite(ms))) throw new RangeError(`want a number of milliseconds above 0, not ${ms}`);
  const nanos = BigInt(Math.ceil(ms * 1e6));
  return { seconds: nanos / 1_000_000_000n, nanos: Number(nanos % 1_000_000_000n) };
}
