import { dirname, resolve } from "node:path";
import * as v from "valibot";
import { InvalidValue, quote } from "../values/invalid.ts";
import { isRecord } from "../values/json.ts";
import { parseYamlDocuments } from "../values/yaml.ts";
import { at, because, ConfigError, checked } from "./config-error.ts";
import { parseProxyUrl } from "./proxy-settings.ts";
import { listOf, Mapping, oneOf, parseBoolean, type Schema, Text, textAs } from "./scalars.ts";

/** PEM that a kubeconfig holds, or names by an absolute path. `where` is its file and field, for errors. */
export type Material = { where: string } & ({ kind: "file"; path: string } | { kind: "inline"; bytes: Buffer });

export interface ClusterEntry {
  server: URL;
  ca: Material | undefined;
  serverName: string | undefined;
  insecure: boolean;
  proxy: URL | undefined;
  disableCompression: boolean;
  /** The extension that an exec plugin gets as `spec.cluster.config`. */
  execConfig: unknown;
}

export interface ExecEntry {
  apiVersion: string;
  command: string;
  args: string[];
  env: Record<string, string>;
  provideClusterInfo: boolean;
  installHint: string;
}

export interface UserEntry {
  where: string;
  pair: { certificate: Material; key: Material } | undefined;
  token: string | undefined;
  tokenFile: string | undefined;
  exec: ExecEntry | undefined;
  /** The impersonation headers that the `as` fields ask for. */
  headers: Record<string, string[]>;
}

/** The cluster and user of a kubeconfig's current context. */
export interface Kubeconfig {
  file: string;
  namespace: string | undefined;
  cluster: ClusterEntry;
  user: UserEntry;
}

const EXEC_GROUP = "client.authentication.k8s.io";
const text = v.nullish(Text, "");
const flag = v.nullish(textAs(parseBoolean), "false");
const list = <T>(item: Schema<T>): Schema<T[]> => v.nullish(listOf(item), []);
const section = <const E extends v.ObjectEntries>(entries: E): Schema<v.InferOutput<v.ObjectSchema<E, undefined>>> =>
  v.pipe(v.nullish(Mapping, {}), v.object(entries));

const Named = list(v.pipe(v.nullish(Mapping, {}), v.looseObject({ name: text })));
const File = section({ kind: text, "current-context": text, clusters: Named, users: Named, contexts: Named });
const Context = section({ cluster: text, user: text, namespace: text });
const Cluster = section({
  server: text,
  "certificate-authority": text,
  "certificate-authority-data": text,
  "tls-server-name": text,
  "insecure-skip-tls-verify": flag,
  "proxy-url": text,
  "disable-compression": flag,
  extensions: v.optional(v.unknown()),
});
const Exec = section({
  apiVersion: oneOf(`${EXEC_GROUP}/v1`, `${EXEC_GROUP}/v1beta1`),
  command: v.pipe(Text, v.nonEmpty(because("it is empty", "Name the plugin's program."))),
  args: list(text),
  env: list(section({ name: Text, value: text })),
  interactiveMode: v.nullish(
    v.union([v.literal(""), oneOf("Never", "IfAvailable", "Always")], because("it is not known", "Write Never.")),
  ),
  provideClusterInfo: flag,
  installHint: text,
});
const User = section({
  "client-certificate": text,
  "client-certificate-data": text,
  "client-key": text,
  "client-key-data": text,
  token: text,
  tokenFile: text,
  username: text,
  as: text,
  "as-uid": text,
  "as-groups": list(Text),
  "as-user-extra": v.pipe(v.nullish(Mapping, {}), v.record(v.string(), list(Text))),
  "auth-provider": v.optional(v.unknown()),
  exec: v.nullish(v.unknown()),
});

function material(file: string, where: string, field: string, path: string, data: string): Material | undefined {
  if (path && data) throw new ConfigError(where, `it has both ${field} and ${field}-data`, "Keep one of them.");
  if (path) return { kind: "file", path: resolve(dirname(file), path), where: `${where}.${field}` };
  if (!data) return undefined;
  if (!/^[\w+/=\s-]*$/.test(data) || data.includes("-----BEGIN")) {
    throw new ConfigError(`${where}.${field}-data`, "it is not base64", "Encode the PEM file: base64 -w0 FILE");
  }
  return { kind: "inline", bytes: Buffer.from(data, "base64"), where: `${where}.${field}-data` };
}

function parseServer(server: string, tlsByDefault: boolean): URL {
  const url = URL.parse(server.includes("://") ? server : `${tlsByDefault ? "https" : "http"}://${server}`);
  if (url && /^https?:$/.test(url.protocol)) {
    url.pathname = url.pathname.replace(/(\/|%2f)+/gi, "/");
    return url;
  }
  throw new InvalidValue(
    `${quote(server.replace(/\/\/.*@/s, "//"))} is not a server's URL`,
    "Write https://HOST:6443.",
  );
}

function parseExec(file: string, where: string, value: unknown, isRun: boolean): ExecEntry {
  const { interactiveMode, command, env, ...rest } = checked(where, Exec, value);
  if (interactiveMode === "Always" && isRun) {
    throw new ConfigError(`${where}.interactiveMode`, "limpet has no terminal to offer", "Write Never.");
  }
  return {
    ...rest,
    command: command.includes("/") ? resolve(dirname(file), command) : command,
    env: Object.fromEntries(env.map(({ name, value }) => [name, value])),
  };
}

function parseUser(file: string, where: string, value: unknown): UserEntry {
  const user = checked(where, User, value);
  const certificate = material(
    file,
    where,
    "client-certificate",
    user["client-certificate"],
    user["client-certificate-data"],
  );
  const key = certificate && material(file, where, "client-key", user["client-key"], user["client-key-data"]);
  if (certificate && !key)
    throw new ConfigError(where, "it has a certificate and no key", "Add client-key or client-key-data.");
  if (user["auth-provider"] || (user.username && !certificate)) {
    const field = user["auth-provider"] ? "auth-provider" : "username";
    throw new ConfigError(`${where}.${field}`, "it is not supported", "Use a certificate, a token or an exec plugin.");
  }
  const impersonation: Record<string, string[]> = { user: [user.as], uid: [user["as-uid"]], group: user["as-groups"] };
  for (const [name, values] of Object.entries(user["as-user-extra"])) {
    const escaped = Buffer.from(name)
      .toString("latin1")
      .replace(/[^\w.-]/g, (byte) => `%${Buffer.from(byte, "latin1").toString("hex")}`);
    impersonation[`extra-${escaped.toLowerCase()}`] = values;
  }
  if (!user.as && Object.values(impersonation).flat().some(Boolean))
    throw new ConfigError(`${where}.as`, "it is missing, and the other as-* fields need it", "Name the user.");
  return {
    where,
    pair: certificate && key && { certificate, key },
    token: user.token.trim() || undefined,
    tokenFile: user.tokenFile ? resolve(dirname(file), user.tokenFile) : undefined,
    exec: user.exec
      ? parseExec(file, `${where}.exec`, user.exec, !certificate && !user.token && !user.tokenFile)
      : undefined,
    headers: Object.fromEntries(
      Object.entries(impersonation).flatMap(([name, who]) => (who.some(Boolean) ? [[`impersonate-${name}`, who]] : [])),
    ),
  };
}

/** A plugin's own settings keep their numbers and booleans, so they are read again with types. */
function execExtension(bytes: Buffer, clusterIndex: number): unknown {
  const child = (value: unknown, key: string): unknown => (isRecord(value) ? value[key] : undefined);
  const [document] = parseYamlDocuments(bytes, { scalars: "typed", duplicateKeys: "last-wins" });
  const clusters = child(document, "clusters");
  const extensions = child(child(Array.isArray(clusters) && clusters[clusterIndex], "cluster"), "extensions");
  const found = Array.isArray(extensions) && extensions.find((entry) => child(entry, "name") === `${EXEC_GROUP}/exec`);
  return child(found, "extension");
}

function pick(file: string, section: string, entries: { name: string }[], name: string, namedBy: string): number {
  const names = entries.map((entry) => entry.name);
  const index = names.indexOf(name);
  if (index < 0) {
    const known =
      names.length > 0 ? `Use one of ${names.slice(0, 10).map(quote).join(", ")}.` : `Add it under ${section}.`;
    throw new ConfigError(
      `${file}: ${namedBy}`,
      name ? `there is no ${quote(name)} in ${section}` : "it is not set",
      known,
    );
  }
  if (names.lastIndexOf(name) !== index) {
    throw new ConfigError(`${file}: ${section}`, `the name ${quote(name)} stands twice`, "Keep one.");
  }
  return index;
}

function readFile(file: string, bytes: Buffer): v.InferOutput<typeof File> {
  const [document] = at(file, () => parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "last-wins" }));
  if (document === undefined)
    throw new ConfigError(file, "it is empty", "Put a kubeconfig there, or run `limpet join`.");
  if (!isRecord(document))
    throw new ConfigError(file, "it is not a kubeconfig", "Put a kubeconfig there, or run `limpet join`.");
  const config = checked(`${file}: `, File, document);
  if (config.kind && config.kind !== "Config") {
    throw new ConfigError(`${file}: kind`, `${quote(config.kind)} is not a kubeconfig`, "Give a file of kind: Config.");
  }
  return config;
}

function parseCluster(file: string, index: number, value: unknown, bytes: Buffer, hasPair: boolean): ClusterEntry {
  const where = `${file}: clusters[${index}].cluster`;
  const cluster = checked(where, Cluster, value);
  const ca = material(
    file,
    where,
    "certificate-authority",
    cluster["certificate-authority"],
    cluster["certificate-authority-data"],
  );
  const insecure = cluster["insecure-skip-tls-verify"];
  if (ca && insecure)
    throw new ConfigError(where, "it has both a CA and insecure-skip-tls-verify", "Remove the latter.");
  return {
    server: at(`${where}.server`, () => parseServer(cluster.server.trim(), Boolean(ca) || insecure || hasPair)),
    ca,
    insecure,
    serverName: cluster["tls-server-name"].replace(/^\[(.*)\]$/, "$1") || undefined,
    proxy: cluster["proxy-url"] ? at(`${where}.proxy-url`, () => parseProxyUrl(cluster["proxy-url"])) : undefined,
    disableCompression: cluster["disable-compression"],
    execConfig: cluster.extensions ? execExtension(bytes, index) : undefined,
  };
}

/** Reads a kubeconfig as kubectl does: only the entries of the current context have to be sound. */
export function parseKubeconfig(file: string, bytes: Buffer): Kubeconfig {
  const { contexts, clusters, users, "current-context": current } = readFile(file, bytes);
  // With no context, the cluster and the user are those that have no name.
  const isNameless =
    !current && !contexts.some(({ name }) => !name) && clusters.some(({ name, cluster }) => !name && cluster);
  const contextIndex = isNameless ? contexts.length : pick(file, "contexts", contexts, current, "current-context");
  const contextAt = `contexts[${contextIndex}].context`;
  const context = checked(`${file}: ${contextAt}`, Context, contexts[contextIndex]?.context);
  const pickUser = (): number => pick(file, "users", users, context.user, `${contextAt}.user`);
  const userIndex = users.some(({ name }) => name === context.user) ? pickUser() : users.length;
  const user = parseUser(file, `${file}: users[${userIndex}].user`, users[userIndex]?.user);
  const index = pick(file, "clusters", clusters, context.cluster, `${contextAt}.cluster`);
  const cluster = parseCluster(file, index, clusters[index]?.cluster, bytes, Boolean(user.pair));
  // Plain HTTP, as to `kubectl proxy`, carries no credential and so needs no user.
  if (cluster.server.protocol === "https:") pickUser();
  return { file, user, cluster, namespace: context.namespace || undefined };
}

/** Reads the kubeconfig in the `cluster-info` ConfigMap, which has one cluster and no context. */
export function parseOnlyCluster(file: string, bytes: Buffer): ClusterEntry {
  const { clusters } = readFile(file, bytes);
  if (clusters.length !== 1)
    throw new ConfigError(file, `it has ${clusters.length} clusters`, "It must have exactly one.");
  return parseCluster(file, 0, clusters[0]?.cluster, bytes, false);
}
