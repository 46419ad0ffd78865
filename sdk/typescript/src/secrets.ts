import { invalid } from "./errors.js";
import type { Init } from "./fields.js";
import type { HostSecretSchema, SecretSchema } from "./gen/cordon/v1/route_pb.js";

/** A token that a sandbox uses at its hosts without holding it. */
export type HostSecret = Init<typeof HostSecretSchema>;

/** Where a token comes from: `{ value }`, `{ file }` or `{ operator }`. */
export type Secret = Init<typeof SecretSchema>;

/** Returns a secret whose token is in one of this process's variables. Inside, that variable holds a placeholder. */
export function secretFromEnv(name: string, settings: Omit<HostSecret, "secret">): HostSecret {
  const value = process.env[name];
  if (value?.trim()) return { ...settings, variable: settings.variable || name, secret: { value } } as HostSecret;
  // What is no name is not quoted, since it may be the token itself.
  const problem = /^[A-Z0-9_]+$/.test(name)
    ? `${name} is not set, or is empty`
    : "want the name of a variable that is set";
  throw invalid("secret", problem);
}

/** Throws for a secret that names a variable. Otherwise a spec from elsewhere could send any variable to any host. */
export function refuseEnvSources(
  holders: { secret?: { source: { case?: string } } | undefined }[],
  path: string,
): void {
  const index = holders.findIndex(({ secret }) => secret?.source.case === "env");
  if (index >= 0) {
    throw invalid(`${path}[${index}].secret.env`, "a spec cannot read variables; use secretFromEnv, or give a value");
  }
}
