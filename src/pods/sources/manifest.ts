/** Turns a static pod's file into a pod, with the checks that the API server would otherwise have made. */
import { createHash } from "node:crypto";
import * as v from "valibot";
import { InvalidValue, quote } from "../../values/invalid.ts";
import { isRecord } from "../../values/json.ts";
import { isDnsSubdomain } from "../../values/names.ts";
import { parseYamlDocuments } from "../../values/yaml.ts";
import { refusal } from "../admission/predicates.ts";
import { checkRelative } from "../host/host.ts";
import { type Container, type Pod, PodSchema } from "../spec/pod.ts";
import {
  allContainers,
  CONFIG_HASH,
  CONFIG_SOURCE,
  environmentReferences,
  isClaim,
  projectionOf,
  volumeReferences,
} from "../spec/traits.ts";

/** With keys in order and nulls left out, so that only a change of meaning changes the pod's UID. */
function canonical(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(canonical);
  if (!isRecord(value)) return value;
  const keys = Object.keys(value).filter((key) => value[key] !== null);
  return Object.fromEntries(keys.sort().map((key) => [key, canonical(value[key])]));
}

const TEXT_MAPS = /^(labels|annotations|nodeSelector)$/;
/** The fields that have a default, which an empty string selects. */
const DEFAULTED = /^(namespace|(imagePull|restart|dns|terminationMessage)Policy|terminationMessagePath|protocol)$/;

/** Go reads YAML 1.1, in which yes, no, on and off are booleans too. */
const SWITCHES =
  /^(host(Network|PID|IPC|Users)|shareProcessNamespace|setHostnameAsFQDN|automountServiceAccountToken|enableServiceLinks|optional|readOnly(RootFilesystem)?|runAsNonRoot|privileged|allowPrivilegeEscalation|stdin(Once)?|tty)$/;

/** In Go a null is the zero value: a field that is not set, or in a list or mapping of text an empty string. */
function asGoReads(value: unknown, field: string): unknown {
  if (Array.isArray(value)) return value.map((item) => asGoReads(item ?? "", ""));
  if (SWITCHES.test(field) && /^(y|yes|on|n|no|off)$/i.test(String(value))) return /^(y|on)/i.test(String(value));
  if (!isRecord(value)) return value;
  const entries = Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1));
  if (TEXT_MAPS.test(field)) return Object.fromEntries(entries.map(([key, text]) => [key, text ?? ""]));
  const set = entries.filter(([key, item]) => item !== null && !(item === "" && DEFAULTED.test(key)));
  return Object.fromEntries(set.map(([key, item]) => [key, asGoReads(item, key)]));
}

function need(holds: unknown, field: string, rule: string): void {
  if (!holds) throw new InvalidValue(`${field}: ${rule}`);
}

function checkNames(field: string, names: string[]): void {
  for (const [at, name] of names.entries()) {
    const isLabel = name.length <= 63 && !name.includes(".") && isDnsSubdomain(name);
    need(isLabel, field, `${quote(name)} is not a name. Use up to 63 lower-case letters, digits and "-"`);
    need(names.indexOf(name) === at, field, `the name ${name} stands twice. Keep one`);
  }
}

function checkContainer(container: Container, volumes: string[]): void {
  const field = `the container ${container.name}`;
  need(container.image.trim(), field, "it has no image. Name one");
  for (const { name, subPath } of container.volumeMounts ?? []) {
    need(volumes.includes(name), field, `it mounts ${quote(name)}, which is not in spec.volumes. Add it`);
    if (subPath) checkRelative(subPath);
  }
  const { startupProbe, livenessProbe, readinessProbe, lifecycle } = container;
  for (const action of [startupProbe, livenessProbe, readinessProbe, lifecycle?.postStart, lifecycle?.preStop]) {
    const given = action && [action.exec, action.httpGet, action.tcpSocket, action.grpc, action.sleep].filter(Boolean);
    need(
      !given || given.length === 1,
      field,
      "a probe or hook needs one action. Give exec, httpGet, tcpSocket or grpc",
    );
  }
}

const MAX_PORT = 65_535;
const NUMBERED = /^(\w*[pP]ort|\w+Seconds|seconds|\w+Threshold|runAs(User|Group)|fsGroup|supplementalGroups)$/;

/** Out of range, a period would spin and a user's number could wrap round to root's. */
function checkNumbers(value: unknown, field: string, key: string): void {
  if (Array.isArray(value)) for (const [at, item] of value.entries()) checkNumbers(item, `${field}[${at}]`, key);
  else if (isRecord(value))
    for (const [name, item] of Object.entries(value)) checkNumbers(item, `${field}.${name}`, name);
  else if (typeof value === "number" && NUMBERED.test(key) && key !== "tolerationSeconds") {
    const max = /port$/i.test(key) ? MAX_PORT : 2 ** 31 - 1;
    need(value >= 0 && value <= max, field, `${value} is out of range. Use a number from 0 to ${max}`);
  }
}

/** The library's own message would quote the value, which may be a password. */
function faultOf({ input, type, expected, message }: v.BaseIssue<unknown>): string {
  if (input === undefined) return "it is missing. Add it";
  const isOurs = type === "custom" || type === "check" || type === "max_value";
  const wanted = isOurs ? message : `Expected ${type === "string" ? "text. Quote it" : (expected ?? `an ${type}`)}`;
  return `it has a value that Kubernetes does not allow here. ${wanted}`;
}

function check(pod: Pod, allowedSysctls: string[]): void {
  const { metadata, spec } = pod;
  const volumes = (spec.volumes ?? []).map(({ name }) => name);
  need(isDnsSubdomain(metadata.name), "metadata.name", 'use lower-case letters, digits, "-" and "."');
  checkNames("metadata.namespace", [metadata.namespace]);
  need(spec.containers.length > 0, "spec.containers", "it is empty. List at least one");
  checkNames("spec.volumes", volumes);
  checkNumbers(spec, "spec", "");
  checkNames(
    "spec.containers",
    allContainers(pod).map(({ name }) => name),
  );
  for (const container of allContainers(pod)) checkContainer(container, volumes);
  const sources = (spec.volumes ?? []).flatMap((volume) => projectionOf(volume)?.sources ?? []);
  const [reference] = [...volumeReferences(pod), ...environmentReferences(pod)];
  const fromCluster =
    (reference && `the ${reference.kind} ${reference.name}`) ||
    (spec.volumes?.some(isClaim) && "a claim") ||
    (sources.some((it) => it.clusterTrustBundle ?? it.podCertificate) && "the cluster's certificates") ||
    (spec.imagePullSecrets?.length && "imagePullSecrets") ||
    ((spec.serviceAccountName || spec.serviceAccount || sources.some((it) => it.serviceAccountToken)) &&
      "a service account");
  need(!fromCluster, "spec", `a static pod cannot use ${fromCluster}. Use a hostPath volume or a plain value`);
  const refused = refusal(pod, allowedSysctls);
  if (refused) throw new InvalidValue(`${refused.message}. Remove it, or check its spelling`);
}

/** Throws an error that names the line or the field. */
export function parseManifest(bytes: Buffer, file: string, nodeName: string, allowedSysctls: string[] = []): Pod {
  const documents = parseYamlDocuments(bytes, { scalars: "typed", duplicateKeys: "last-wins" });
  need(documents.length === 1, "the file", `it holds ${documents.length} documents. Give each Pod a file of its own`);
  const document = canonical(documents[0]);
  need(
    isRecord(document) && document.kind === "Pod" && document.apiVersion === "v1",
    "kind",
    "write kind: Pod and apiVersion: v1",
  );
  const parsed = v.safeParse(PodSchema, asGoReads(documents[0], ""), { abortEarly: true });
  if (!parsed.success) {
    const [issue] = parsed.issues;
    throw new InvalidValue(`${v.getDotPath(issue)}: ${faultOf(issue)}`);
  }
  const { metadata, spec } = parsed.output;
  const uid = createHash("sha256")
    .update(JSON.stringify([document, nodeName, file]))
    .digest("hex")
    .slice(0, 32);
  const pod: Pod = {
    metadata: {
      name: `${metadata.name}-${nodeName}`,
      namespace: metadata.namespace,
      uid,
      resourceVersion: "",
      labels: metadata.labels,
      annotations: { ...metadata.annotations, [CONFIG_SOURCE]: "file", [CONFIG_HASH]: uid },
    },
    spec: {
      ...spec,
      nodeName,
      tolerations: [{ operator: "Exists", effect: "NoExecute" }, ...(spec.tolerations ?? [])],
    },
    status: {},
  };
  check(pod, allowedSysctls);
  return pod;
}
