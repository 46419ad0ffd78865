import type { DescField, DescMessage } from "@bufbuild/protobuf";
import type { Duration } from "@bufbuild/protobuf/wkt";
import { CordonError, invalid } from "./errors.js";

/** Throws for a key that the message does not have. Encoding would drop it, and with it a restriction. */
export function checkFields(schema: DescMessage, value: unknown, path = ""): void {
  if (value === undefined || value === null) return;
  if (typeof value !== "object" || Array.isArray(value)) throw invalid(path.slice(0, -1), "want an object");
  for (const [key, item] of Object.entries(value)) {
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
  if (field.fieldKind === "list" && !Array.isArray(value)) throw invalid(path, "want an array");
  if (!field.message) return;
  if (field.fieldKind === "message") checkFields(field.message, value, `${path}.`);
  else for (const [key, item] of Object.entries(value ?? {})) checkFields(field.message, item, `${path}[${key}].`);
}

/** Converts milliseconds for the API's Duration fields. */
export function duration(ms: number): Pick<Duration, "seconds" | "nanos"> {
  if (!(ms > 0 && Number.isFinite(ms))) throw new RangeError(`want a number of milliseconds above 0, not ${ms}`);
  const nanos = BigInt(Math.ceil(ms * 1e6));
  return { seconds: nanos / 1_000_000_000n, nanos: Number(nanos % 1_000_000_000n) };
}
