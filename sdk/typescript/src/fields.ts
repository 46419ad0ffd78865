import {
  create,
  type DescEnum,
  type DescField,
  type DescMessage,
  type DescOneof,
  type Message,
  type MessageInitShape,
  type MessageJsonType,
  type MessageShape,
  ScalarType,
} from "@bufbuild/protobuf";
import {
  type Duration,
  DurationSchema,
  durationMs,
  type Timestamp,
  TimestampSchema,
  timestampFromMs,
} from "@bufbuild/protobuf/wkt";
import { CordonError, invalid } from "./errors.js";
import { parseDuration, parseSize } from "./units.js";

/**
 * A message as a program may write it. Every field is optional; an enum may be its name ("private"), a size "512MiB",
 * a duration "10m", and a time a Date or a duration from now; and a member of a oneof may stand by itself, as in
 * `{ file: "/path" }`.
 */
export type Init<Schema extends DescMessage> =
  MessageInitShape<Schema> | Fields<MessageShape<Schema>, MessageJsonType<Schema>>;

// M is a generated message type. J is its generated JSON type, which has the names of the enums' values and of the
// oneofs' members.
type Fields<M, J> = {
  [K in keyof M | keyof J]?:
    | (K extends keyof M ? (K extends keyof J ? Value<NonNullable<M[K]>, NonNullable<J[K]>> : M[K]) : J[K & keyof J])
    | undefined;
};

type Value<M, J> = [M] extends [bigint]
  ? bigint | number | string
  : [M] extends [Duration]
    ? MessageInitShape<typeof DurationSchema> | string
    : [M] extends [Timestamp]
      ? MessageInitShape<typeof TimestampSchema> | Date | string
      : [M, J] extends [(infer Item)[], (infer JsonItem)[]]
        ? readonly Value<Item, JsonItem>[]
        : [M] extends [Message]
          ? Fields<M, J>
          : [M, J] extends [number, string]
            ? M | J | ShortName<J, Prefix<J>>
            : [M] extends [Record<string, Message>]
              ? Record<string, Fields<M[keyof M], J[keyof J]>>
              : M;

type Prefix<Name> = Name extends `${infer P}UNSPECIFIED` ? P : never;
type ShortName<Name, P extends string> = Name extends `${P}${infer S}` ? Exclude<Lowercase<S>, "unspecified"> : never;

/** Builds a message. It throws for a key that the message does not have, which encoding would drop. */
export function build<Schema extends DescMessage>(schema: Schema, value: unknown, path = ""): MessageShape<Schema> {
  const fields: Record<string, unknown> = {};
  const prefix = path && `${path}.`;
  const set = (field: DescField, item: unknown) => {
    const built = buildField(field, item, prefix + field.localName);
    if (field.oneof && fields[field.oneof.localName]) throw invalid(path, `want only one of ${cases(field.oneof)}`);
    fields[(field.oneof ?? field).localName] = field.oneof ? { case: field.localName, value: built } : built;
  };
  for (const [key, item] of entries(value ?? {}, path)) {
    if (key === "$typeName" || key === "$unknown" || item === undefined) continue;
    const field = schema.fields.find(({ localName }) => localName === key);
    const oneof = schema.oneofs.find(({ localName }) => localName === key);
    if (field) {
      if (item !== null || field.fieldKind === "list" || field.fieldKind === "map") set(field, item);
    } else if (!oneof) {
      throw new CordonError("UNKNOWN_FIELD", `${prefix}${key}: there is no such field`, prefix + key);
    } else if (item?.case !== undefined || entries(item, prefix + key).some(([k]) => k !== "case" && k !== "value")) {
      const member = oneof.fields.find(({ localName }) => localName === item.case);
      if (!member) throw invalid(prefix + key, `want a case of ${cases(oneof)}`);
      set(member, item.value);
    }
  }
  const message = create(schema, fields as MessageInitShape<Schema>);
  // A message from a newer supctl or supervisor may have restrictions that this package does not know.
  const unknown = (value as Partial<Message> | undefined)?.$unknown;
  if (unknown) message.$unknown = unknown;
  return message;
}

const cases = (oneof: DescOneof) => oneof.fields.map(({ localName }) => localName).join(" or ");

function buildField(field: DescField, value: unknown, path: string): unknown {
  if (field.fieldKind === "list") {
    if (!Array.isArray(value)) throw invalid(path, "want an array");
    return Array.from(value, (item, index) => buildValue(field, item, `${path}[${index}]`));
  }
  if (field.fieldKind === "map") {
    return Object.fromEntries(entries(value, path).map(([k, item]) => [k, buildValue(field, item, `${path}[${k}]`)]));
  }
  return buildValue(field, value, path);
}

/** Reads the strings that stand for other types. Encoding would convert any value, and make true of "false". */
function buildValue(field: DescField, value: unknown, path: string): unknown {
  const { message, scalar } = field;
  try {
    if (message?.typeName === DurationSchema.typeName && (typeof value === "string" || typeof value === "number")) {
      return create(DurationSchema, parseDuration(`${value}`));
    }
    if (message?.typeName === TimestampSchema.typeName && (typeof value === "string" || value instanceof Date)) {
      return parseTime(value);
    }
    if (typeof value === "string" && field.enum) return parseEnum(field.enum, value);
    if (typeof value === "string" && scalar === ScalarType.UINT64 && field.name.includes("bytes")) {
      return parseSize(value);
    }
  } catch (error) {
    throw invalid(path, (error as Error).message);
  }
  if (message) return build(message, value, path);
  if (scalar === ScalarType.BYTES) {
    if (!(value instanceof Uint8Array)) throw invalid(path, "want a Uint8Array");
    return value;
  }
  const want = scalar === ScalarType.STRING ? "string" : scalar === ScalarType.BOOL ? "boolean" : "number";
  const got = typeof value === "bigint" ? "number" : typeof value;
  if (got !== want) throw invalid(path, `want a ${want}, not ${got}`);
  const unsigned = scalar === ScalarType.UINT32 || scalar === ScalarType.UINT64;
  if (unsigned && !(Number.isInteger(Number(value)) && Number(value) >= 0)) {
    throw invalid(path, `want a whole number that is not negative, not ${value}`);
  }
  return value;
}

/** Reads a Date, a time in RFC 3339, or a duration from now. */
function parseTime(time: Date | string): Timestamp {
  const isDate = time instanceof Date || /^\d{4}-.*(Z|[+-]\d\d:\d\d)$/.test(time);
  const ms = isDate ? new Date(time).getTime() : Date.now() + durationMs(create(DurationSchema, parseDuration(time)));
  if (Number.isNaN(ms)) throw new RangeError(`want a valid time, not ${time}`);
  return timestampFromMs(Math.ceil(ms));
}

/** Reads an enum's value by its short name, such as "allowlist", or by its full one, in any case. */
function parseEnum({ values }: DescEnum, text: string): number {
  const name = text.toUpperCase();
  const named = values.filter(({ number }) => number !== 0);
  const found = values.find((value) => value.name === name) ?? named.find(({ localName }) => localName === name);
  if (found) return found.number;
  const names = named.map(({ localName }) => localName.toLowerCase());
  throw new RangeError(`want one of ${names.join(", ")}, not ${JSON.stringify(text)}`);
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
