/** A container's environment, the downward API and `$(VAR)` expansion. */

import type { Resources } from "../../node/resources.ts";
import { joinHostPort } from "../../values/url.ts";
import { own } from "./fields.ts";
import type { Container, Downward, FileKeyRef, Pod } from "./pod.ts";
import { amountOf, enforcedLimit, RESOURCES, requestOf } from "./resources.ts";
import { plannedContainers, type Reference, referenceIn } from "./traits.ts";

/** What the downward API may tell, besides the pod itself. */
export interface DownwardValues {
  hostIps: string[];
  podIps: string[];
  allocatable: Resources;
}

/** The keys of a ConfigMap or a Secret. Those of `binary`, which are all of a Secret's, are in base64. */
export interface Content {
  text: Record<string, string>;
  binary: Record<string, string>;
  /** The object's resourceVersion, by which a stored copy is known to be still right. */
  version?: string | undefined;
  /** A Secret's. */
  type?: string | undefined;
  uid?: string | undefined;
}

export type Environment = Map<string, string>;

/** `$(NAME)` becomes its value if it has one, `$$` becomes `$`, and all else stays. */
export function expand(text: string, lookUp: (name: string) => string | undefined): string {
  // Without this bound, a long run of "$(" would be searched to its end from each of them.
  const end = text.lastIndexOf(")") + 1;
  const head = text
    .slice(0, end)
    .replace(/\$(?:\$|\(([^)]*)\))/g, (whole, name?: string) => (name === undefined ? "$" : (lookUp(name) ?? whole)));
  return head + text.slice(end).replaceAll("$$", () => "$");
}

/**
 * Why a container could not be started. The runtime's words quote its program, which may hold a variable's value. They
 * would stay in the log and the history after the pod is gone, when a report no longer knows what to strike out.
 */
export function startFailure({ command = [], args = [], env = [], envFrom = [] }: Container, words: string): string {
  const [program = ""] = [...command, ...args];
  return env.length + envFrom.length > 0 && program.includes("$(")
    ? "cannot start the program. Check the first word of the command: it may hold a Secret, so the cause is not shown"
    : words;
}

const ESCAPES: Record<string, string> = {
  "\x07": "a",
  "\b": "b",
  "\f": "f",
  "\n": "n",
  "\r": "r",
  "\t": "t",
  "\v": "v",
};

/** Quotes as Go's %q does, which is what programs that read a labels file expect. */
function goQuote(text: string): string {
  const escaped = text.replace(/["\\]|(?! )[\p{C}\p{Z}]/gu, (character) => {
    const code = character.codePointAt(0) ?? 0;
    if (character === '"' || character === "\\" || ESCAPES[character]) return `\\${ESCAPES[character] ?? character}`;
    const [letter, digits] = code < 0x80 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
    return `\\${letter}${code.toString(16).padStart(digits, "0")}`;
  });
  return `"${escaped}"`;
}

function fieldValue({ metadata, spec }: Pod, path: string, { hostIps, podIps }: DownwardValues): string {
  const [, map, key] = /^metadata\.(labels|annotations)(?:\['(.*)'\])?$/.exec(path) ?? [];
  if (map) {
    const entries = map === "labels" ? metadata.labels : metadata.annotations;
    if (key !== undefined) return own(entries, key) ?? "";
    const lines = Object.keys(entries).sort();
    return lines.map((name) => `${name}=${goQuote(entries[name] ?? "")}`).join("\n");
  }
  const values = {
    "metadata.name": metadata.name,
    "metadata.namespace": metadata.namespace,
    "metadata.uid": metadata.uid,
    "spec.nodeName": spec.nodeName ?? "",
    "spec.serviceAccountName": spec.serviceAccountName ?? "",
    "status.hostIP": hostIps[0] ?? "",
    "status.hostIPs": hostIps.join(),
    "status.podIP": podIps[0] ?? "",
    "status.podIPs": podIps.join(),
  };
  const value = own(values, path);
  if (value === undefined) throw new Error(`unsupported fieldPath: ${path}`);
  return value;
}

export function downwardValue(pod: Pod, source: Downward, values: DownwardValues, within?: Container): string {
  if (source.fieldRef) return fieldValue(pod, source.fieldRef.fieldPath, values);
  const { containerName, resource: path = "", divisor } = source.resourceFieldRef ?? {};
  const container = containerName ? plannedContainers(pod).find(({ name }) => name === containerName) : within;
  const resource = RESOURCES.find((name) => path === `limits.${name}` || path === `requests.${name}`);
  if (!container || !resource) throw new Error(`unsupported resourceFieldRef: ${path} of ${containerName}`);
  const amount = path.startsWith("limits")
    ? enforcedLimit(pod, container, resource) || values.allocatable[resource]
    : requestOf(container, resource);
  return String(Math.ceil(amount / (amountOf(resource, divisor) || amountOf(resource, "1"))));
}

function variablesIn({ kind }: Reference, content: Content | null): [string, string][] {
  if (kind === "ConfigMap") return Object.entries(content?.text ?? {});
  return Object.entries(content?.binary ?? {}).map(([key, value]) => [key, Buffer.from(value, "base64").toString()]);
}

/** `read` gives null for an optional object that does not exist, and throws for one that is required. */
export async function environmentOf(
  pod: Pod,
  container: Container,
  values: DownwardValues,
  services: Record<string, string>,
  read: (reference: Reference) => Promise<Content | null>,
  readFileKey?: (reference: FileKeyRef) => Promise<string | undefined> | undefined,
): Promise<Environment> {
  const env: Environment = new Map(Object.entries(services));
  for (const { configMapRef, secretRef, prefix = "" } of container.envFrom ?? []) {
    const reference = referenceIn(configMapRef, secretRef);
    if (reference)
      for (const [key, value] of variablesIn(reference, await read(reference))) env.set(prefix + key, value);
  }
  for (const { name, value, valueFrom } of container.env ?? []) {
    const reference = referenceIn(valueFrom?.configMapKeyRef, valueFrom?.secretKeyRef);
    if (value || !valueFrom) env.set(name, expand(value ?? "", env.get.bind(env)));
    else if (valueFrom.fileKeyRef) {
      const found = await readFileKey?.(valueFrom.fileKeyRef);
      if (found !== undefined) env.set(name, found);
    } else if (!reference) env.set(name, downwardValue(pod, valueFrom, values, container));
    else {
      const key = (valueFrom.configMapKeyRef ?? valueFrom.secretKeyRef)?.key;
      const found = variablesIn(reference, await read(reference)).find(([each]) => each === key);
      if (found) env.set(name, found[1]);
      else if (!reference.optional) {
        throw new Error(`couldn't find key ${key} in ${reference.kind} ${pod.metadata.namespace}/${reference.name}`);
      }
    }
  }
  // The runtime would refuse it too, with an error that shows the value.
  for (const [name, value] of env) if (value.includes("\0")) throw new Error(`the variable ${name} holds a NUL byte`);
  return env;
}

export interface Service {
  name: string;
  clusterIp: string;
  ports: { name?: string | undefined; port: number; protocol: string }[];
}

/** The variables by which a container finds Services, with those in the style of Docker's links. */
export function serviceVariables(services: Service[]): Record<string, string> {
  const upper = (name: string): string => name.replaceAll("-", "_").toUpperCase();
  const env: Record<string, string> = {};
  for (const { name, clusterIp, ports } of services) {
    const prefix = upper(name);
    env[`${prefix}_SERVICE_HOST`] = clusterIp;
    for (const [at, { name: portName, port, protocol }] of ports.entries()) {
      const url = `${protocol.toLowerCase()}://${joinHostPort(clusterIp, port)}`;
      if (at === 0) Object.assign(env, { [`${prefix}_SERVICE_PORT`]: String(port), [`${prefix}_PORT`]: url });
      if (portName) env[`${prefix}_SERVICE_PORT_${upper(portName)}`] = String(port);
      const link = `${prefix}_PORT_${port}_${protocol}`;
      env[link] = url;
      env[`${link}_PROTO`] = protocol.toLowerCase();
      env[`${link}_PORT`] = String(port);
      env[`${link}_ADDR`] = clusterIp;
    }
  }
  return env;
}
