import { invalid } from "./errors.js";
import type { Init } from "./fields.js";
import type { HostSecretSchema, Secret as SecretMessage, SecretSchema } from "./gen/cordon/v1/route_pb.js";
import type { Spec } from "./gen/cordon/v1/sandbox_pb.js";

/** A token that a sandbox uses at its hosts without holding it. */
export type HostSecret = Init<typeof HostSecretSchema>;

/** Where a token comes from: `{ value }`, `{ file }` or `{ operator }`. */
export type Secret = Init<typeof SecretSchema>;

/** Returns a secret whose token is in one of this process's variables. Inside, that variable holds a placeholder. */
export function secretFromEnv(name: string, settings: Omit<HostSecret, "secret">): HostSecret {
  const value = process.env[name];
  const secret = { value, valueFrom: name };
  if (value?.trim()) return { ...settings, variable: settings.variable || name, secret } as HostSecret;
  // What is no name is not quoted, since it may be the token itself.
  const problem = /^[A-Z0-9_]+$/.test(name)
    ? `${name} is not set, or is empty`
    : "want the name of a variable that is set";
  throw invalid("secret", problem);
}

/** Throws for a secret that names a variable. Otherwise a spec from elsewhere could send any variable to any host. */
export function refuseEnvSources(holders: { secret?: SecretMessage | undefined }[], path: string): void {
  for (const [index, { secret }] of holders.entries()) {
    if (!secret) continue;
    const { source, valueFrom } = secret;
    // The start of a kept sandbox reads valueFrom, so only a spec that has the variable's value may name it.
    if (source.case === "env" || (valueFrom && !(source.value && process.env[valueFrom] === source.value))) {
      const field = `${path}[${index}].secret.${source.case === "env" ? "env" : "valueFrom"}`;
      throw invalid(field, "a spec cannot read variables; use secretFromEnv, or give a value");
    }
  }
}

/** Returns the secrets that are given, and with them those of a stopped sandbox that came from variables. */
export function readAgain(spec: Spec, given: Record<string, Secret>): Record<string, Secret> {
  const secrets = { ...given };
  for (const { name, secret } of [...spec.routes, ...spec.secrets]) {
    if (Object.hasOwn(given, name) || secret?.source.case !== "value" || !secret.valueFrom) continue;
    const { valueFrom } = secret;
    const value = process.env[valueFrom];
    if (!value?.trim()) {
      throw invalid("secrets", `the secret ${name} is never stored, and ${valueFrom} is not set, or is empty`);
    }
    secrets[name] = { value, valueFrom };
  }
  return secrets;
}
