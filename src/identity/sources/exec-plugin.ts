import * as v from "valibot";
import type { ExecEntry, Kubeconfig } from "../../config/kubeconfig.ts";
import { pairOf, parseCertificates, parsePrivateKey } from "../../pki/pem.ts";
import { ProblemError } from "../../problems/problem.ts";
import { withDeadline } from "../../system/async.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import type { System } from "../../system/system.ts";
import type { Endpoint } from "../../transport/access.ts";
import { formatDuration } from "../../values/duration.ts";
import { faultOf, InvalidValue } from "../../values/invalid.ts";
import { isRecord, parseJson } from "../../values/json.ts";
import { secretVariables, striking } from "../../values/secrets.ts";
import { parseYamlDocuments } from "../../values/yaml.ts";
import { type Credential, checkToken, credentialOf } from "../credential.ts";

const MAX_OUTPUT_BYTES = 1 << 20;
/** More is held than is shown, so that a secret is still whole when it is struck out. */
const STDERR_LENGTH = { held: 16_000, shown: 1000 };
const SECRET_ARGUMENT = /(?:^|\s)--?[\w-]*(?:token|secret|password|key)[= ](\S+)/gi;
/** The time zone is required, or the time would be read in the device's own. */
const RFC_3339 = /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:?\d\d)$/;
/** These belong to the agent's own unit. A plugin that spoke to systemd with them would be taken for the agent. */
const UNIT_VARIABLES = { NOTIFY_SOCKET: undefined, WATCHDOG_USEC: undefined, WATCHDOG_PID: undefined };

export interface Plugin {
  exec: ExecEntry;
  /** The value of `KUBERNETES_EXEC_INFO`. */
  info: string;
}

/** `expiresMs` is the earlier of the end that the plugin states and the certificate's or token's own. */
export interface Printed extends Credential {
  ownExpiresMs: number | undefined;
}

const text = v.nullish(v.string(), "");
const Reply = v.object({
  apiVersion: text,
  kind: v.nullish(v.literal("ExecCredential")),
  status: v.object({ token: text, clientCertificateData: text, clientKeyData: text, expirationTimestamp: text }),
});

export function pluginOf(exec: ExecEntry, { cluster }: Kubeconfig, endpoint: Endpoint): Plugin {
  const details = {
    server: endpoint.server.href.replace(/\/$/, ""),
    "tls-server-name": endpoint.serverName,
    "insecure-skip-tls-verify": endpoint.insecure || undefined,
    "certificate-authority-data": endpoint.ca && btoa(endpoint.ca),
    "proxy-url": endpoint.proxy?.href.replace(/\/$/, ""),
    "disable-compression": cluster.disableCompression || undefined,
    config: cluster.execConfig ?? null,
  };
  const spec = { cluster: exec.provideClusterInfo ? details : undefined, interactive: false };
  return { exec, info: JSON.stringify({ kind: "ExecCredential", apiVersion: exec.apiVersion, spec }) };
}

/** client-go reads YAML here too. */
function parseOutput(stdout: string): unknown {
  try {
    return parseJson(stdout);
  } catch {
    return parseYamlDocuments(Buffer.from(stdout), { scalars: "text", duplicateKeys: "last-wins" })[0];
  }
}

/** Errors never quote the output, which holds secrets. */
export function parseExecCredential(stdout: string, exec: ExecEntry): Printed {
  const output = parseOutput(stdout);
  if (!isRecord(output)) throw new InvalidValue("it is not an ExecCredential in JSON");
  const reply = v.safeParse(Reply, output, { abortEarly: true });
  if (!reply.success) throw new InvalidValue(`its ${v.getDotPath(reply.issues[0])} is missing or has the wrong form`);
  if (reply.output.apiVersion !== exec.apiVersion) throw new InvalidValue(`its apiVersion is not ${exec.apiVersion}`);
  const { token, clientCertificateData, clientKeyData, expirationTimestamp } = reply.output.status;
  const hasPair = Boolean(clientCertificateData || clientKeyData);
  if (!token && !hasPair) throw new InvalidValue("its status has neither a token nor a certificate");
  const pair = hasPair ? pairOf(parseCertificates(clientCertificateData), parsePrivateKey(clientKeyData)) : undefined;
  const own = credentialOf("exec", exec.command, pair, token ? checkToken(token.trim()) : undefined);
  const credential = { ...own, ownExpiresMs: own.expiresMs };
  if (!expirationTimestamp) return credential;
  const statedMs = RFC_3339.test(expirationTimestamp) ? Date.parse(expirationTimestamp) : Number.NaN;
  if (Number.isNaN(statedMs)) throw new InvalidValue("its expirationTimestamp is not an RFC 3339 time");
  // Go writes a time that was never set as the year 1.
  if (statedMs < 0) return credential;
  return { ...credential, expiresMs: Math.min(statedMs, credential.expiresMs ?? statedMs) };
}

/** A plugin that fails often repeats what it was given. */
function shown(stderr: string, exec: ExecEntry, env: System["env"]): string {
  const inArguments = exec.args.join(" ").matchAll(SECRET_ARGUMENT);
  const given = [...secretVariables({ ...env, ...exec.env }), ...inArguments.map(([, value = ""]) => value)];
  return striking(given)(stderr).slice(-STDERR_LENGTH.shown).trim();
}

/** Runs the plugin once. A failure shows the end of its standard error, and never its standard output. */
export async function runPlugin(
  { clock, run, env }: Pick<System, "clock" | "run" | "env">,
  { exec, info }: Plugin,
  timeoutMs: number,
  signal: AbortSignal,
): Promise<Printed> {
  let stderr = "";
  const failure = (what: string, remedy?: string): ProblemError => {
    const said = stderr.trim() ? `: ${shown(stderr, exec, env)}` : "";
    return new ProblemError("exec-plugin-failed", `the credential plugin ${exec.command} ${what}${said}`, remedy);
  };
  const command = {
    argv: [exec.command, ...exec.args],
    env: { ...env, ...UNIT_VARIABLES, ...exec.env, KUBERNETES_EXEC_INFO: info },
    maxOutputBytes: MAX_OUTPUT_BYTES,
  };
  const late = (): Error =>
    failure(`timed out after ${formatDuration(timeoutMs)}`, "Find what it waits for, or raise --exec-timeout.");
  const outcome = await withDeadline(clock, timeoutMs, signal, late, (own) =>
    run(command, own, (more) => {
      stderr = (stderr + more).slice(-STDERR_LENGTH.held);
    }),
  ).catch((error: unknown) => {
    if (signal.aborted || error instanceof ProblemError) throw error;
    if (codeOf(error) !== "ENOENT") throw failure(`cannot be run (${reasonOf(error)})`);
    const remedy = "Install it and the interpreter on its first line, or correct exec.command in the kubeconfig.";
    throw failure("was not found", exec.installHint.trim() || remedy);
  });
  if (outcome.overflowed) throw failure("printed more than the limit of 1 MiB");
  if (outcome.exit !== 0)
    throw failure(`ended with ${typeof outcome.exit === "number" ? "exit code " : ""}${outcome.exit}`);
  try {
    return parseExecCredential(outcome.stdout, exec);
  } catch (error) {
    throw failure(`printed no usable credential (${faultOf(error)})`);
  }
}
