// Profiles and the user's git credentials are supctl's. Messages go to it and come back through pipes.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { accessSync, constants, realpathSync, statSync } from "node:fs";
import { isAbsolute, join } from "node:path";
import { text } from "node:stream/consumers";
import { CordonError, type Reason } from "./errors.js";
import type { Spec } from "./gen/cordon/v1/sandbox_pb.js";

interface Reply {
  message?: string;
  notices?: string[];
  error?: { reason: Reason; message: string; field: string };
}

export class Supctl {
  constructor(
    readonly socket: string,
    /** The program that the user named, if any. */
    readonly program: string | undefined,
  ) {}

  /** Runs `supctl sdk` for a sandbox with that spec, and returns its reply. */
  async call(
    args: string[],
    request: Uint8Array,
    spec: Spec,
    signal?: AbortSignal,
  ): Promise<{ message: Uint8Array; notices: string[] }> {
    const program = this.program || find(spec);
    const child = spawn(program, ["sdk", ...args, `--socket=${this.socket}`], { signal });
    // If supctl ends without reading, its exit code says why.
    child.stdin.on("error", () => {}).end(request);
    const [stdout, stderr, [code]] = await Promise.all([
      text(child.stdout),
      text(child.stderr),
      once(child, "close"),
    ]).catch((cause) => {
      signal?.throwIfAborted();
      throw new CordonError("SUPCTL_FAILED", `cannot run ${program}: ${cause.message}`, "", { cause });
    });
    if (code !== 0) {
      throw new CordonError("SUPCTL_FAILED", `${program} failed, and may be older than this client: ${stderr.trim()}`);
    }
    const { message = "", notices = [], error }: Reply = JSON.parse(stdout);
    if (error) throw new CordonError(error.reason, [error.message, ...notices].join("; "), error.field);
    return { message: Buffer.from(message, "base64"), notices };
  }
}

/** Finds supctl on the PATH. npm puts a project's directories there, so those that the sandbox can write are skipped. */
function find({ workspace, layout, mounts }: Spec): string {
  const writable = [workspace, layout?.outputs, layout?.scratch, ...mounts.filter((mount) => mount.writable)];
  const untrusted = writable.flatMap((dir) => (dir?.source ? [dir.source, realPath(dir.source)] : []));
  const isTrusted = (path: string) => !untrusted.some((dir) => `${path}/`.startsWith(join(dir, "/")));
  for (const dir of process.env.PATH?.split(":").filter(isAbsolute) ?? []) {
    const program = join(dir, "supctl");
    if (isProgram(program) && [program, realPath(dir), realPath(program)].every(isTrusted)) return program;
  }
  throw new CordonError(
    "SUPCTL_FAILED",
    "profiles and git credentials need supctl, which is not on the PATH outside the sandbox's writable directories; " +
      "install it, or name it in the client's option supctl",
  );
}

function realPath(path: string): string {
  try {
    return realpathSync(path);
  } catch {
    return path;
  }
}

function isProgram(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    return statSync(path).isFile();
  } catch {
    return false;
  }
}
