import { type AttachOptions, Command, type ExecResult, kill, type Site, type WaitOptions } from "./command.js";
import type { CallOptions } from "./connection.js";
import { checkOptions } from "./fields.js";

/** A handle on a command that outlives its client, from Sandbox.spawnDetached or Sandbox.command. */
export class DetachedCommand {
  readonly #site: Site;

  /** @internal */
  constructor(
    site: Site,
    /** Its id in the sandbox. */
    readonly id: string,
  ) {
    this.#site = site;
  }

  /** Joins the command, running or ended. The last 1 MiB of each stream is replayed. Disposing of the result detaches. */
  async attach(options: AttachOptions = {}): Promise<Command> {
    checkOptions(options, "stdin", "offsets", "signal");
    return Command.attach(this.#site, this.id, options);
  }

  /** Waits for the end, and returns the output that was kept. An abort leaves the command running. */
  async wait(options: CallOptions & WaitOptions = {}): Promise<ExecResult> {
    checkOptions(options, "maxOutputBytes", "signal");
    await using attachment = await this.attach({ signal: options.signal });
    return await attachment.wait(options);
  }

  /** Signals the command's process group; SIGKILL reaches all of its descendants. It does nothing once that has ended. */
  async kill(signal: NodeJS.Signals = "SIGTERM"): Promise<void> {
    await kill(this.#site.api, this.#site.sandbox, this.id, signal);
  }
}
