import { existsSync } from "node:fs";
import { fromBinary } from "@bufbuild/protobuf";
import { type ServiceError, status } from "@grpc/grpc-js";
import { ErrorInfoSchema, StatusSchema } from "./gen/cordon/sdk/status_pb.js";
import type { ErrorReason } from "./gen/cordon/v1/error_pb.js";

export const DEFAULT_SOCKET = "/run/cordon/supervisor.sock";

/**
 * The API's ErrorReason by name. UNREACHABLE means that no supervisor answered, and OUTPUT_LOST that a
 * command was killed because some of its output could not be had after a restart. SUPCTL_FAILED means that
 * supctl, which profiles and git credentials need, could not be run.
 */
export type Reason = keyof typeof ErrorReason | "UNREACHABLE" | "OUTPUT_LOST" | "SUPCTL_FAILED";

/** A call that failed. A command that ran and failed is a result, not an error. */
export class CordonError extends Error {
  override readonly name = "CordonError";

  constructor(
    readonly reason: Reason,
    message: string,
    /** The path of the request's field at fault, or "". */
    readonly field = "",
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function invalid(field: string, problem: string): CordonError {
  return new CordonError("INVALID_ARGUMENT", `${field}: ${problem}`, field);
}

/** Turns gRPC's errors into CordonErrors, and returns others as they are. */
export function translate(cause: unknown, socket: string): unknown {
  if (!(cause instanceof Error && "metadata" in cause)) return cause;
  const { code, details, metadata } = cause as ServiceError;
  const [trailer] = metadata.get("grpc-status-details-bin");
  for (const detail of Buffer.isBuffer(trailer) ? fromBinary(StatusSchema, trailer).details : []) {
    if (!detail.typeUrl.endsWith("/google.rpc.ErrorInfo")) continue;
    const info = fromBinary(ErrorInfoSchema, detail.value);
    if (info.domain === "cordon")
      return new CordonError(info.reason as Reason, details, info.metadata.field, { cause });
  }
  if (code === status.UNAVAILABLE) {
    return new CordonError("UNREACHABLE", `cannot reach the supervisor at ${socket}: ${why(details, socket)}`, "", {
      cause,
    });
  }
  const hint = code === status.UNIMPLEMENTED ? "the supervisor is older than this client: " : "";
  return new CordonError("UNSPECIFIED", hint + details, "", { cause });
}

function why(details: string, socket: string): string {
  if (details.includes("EACCES")) return "permission denied; join the socket's group and log in again";
  if (!existsSync(socket)) {
    const word = /^[\w/.-]+$/.test(socket) ? socket : `'${socket.replaceAll("'", "'\\''")}'`;
    const start = `sudo supervisor --socket-group $(id -g)${socket === DEFAULT_SOCKET ? "" : ` --socket ${word}`}`;
    const service =
      socket === DEFAULT_SOCKET ? " (if the package is installed, with `sudo systemctl start cordon` instead)" : "";
    return `nothing listens there; start one with \`${start}\`${service}, or set CORDON_SOCKET if it listens elsewhere`;
  }
  if (details.includes("ECONNREFUSED")) {
    return "nothing listens there any more; start it again as it was started before, since it finds its sandboxes by its --state-dir";
  }
  return details;
}
