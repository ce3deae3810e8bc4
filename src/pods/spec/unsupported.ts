/** Finds what a pod asks for that limpet cannot honour, so that it is refused and never passed over. */

import { isRecord } from "../../values/json.ts";
import { isExtendedResource } from "../../values/labels.ts";
import { type Container, type Pod, PodSpecSchema } from "./pod.ts";
import { RESOURCES } from "./resources.ts";
import { appArmorAnnotation, appArmorOf } from "./security.ts";
import { signalNumber } from "./stop-signal.ts";
import { plannedContainers } from "./traits.ts";

/** As much of a valibot schema as says which fields it lists. */
interface Shape {
  type: string;
  entries?: Record<string, Shape>;
  wrapped?: Shape;
  item?: Shape;
}

/**
 * An unknown field that is false or empty asks for nothing. But a volume's source always asks for something, and so
 * does a security setting: `allowPrivilegeEscalation: false` in the wrong place must not be passed over.
 */
function asksForNothing(value: unknown, parent: string): boolean {
  if (/\.(volumes|sources)\[\d+\]$/.test(parent)) return false;
  if (parent.includes(".securityContext") && (value === false || value === 0)) return false;
  return !value || (typeof value === "object" && Object.keys(value).length === 0);
}

function* unknownFields(shape: Shape, value: unknown, path: string): Generator<string> {
  if (shape.wrapped) yield* unknownFields(shape.wrapped, value, path);
  else if (shape.item && Array.isArray(value)) {
    for (const [at, item] of value.entries()) yield* unknownFields(shape.item, item, `${path}[${at}]`);
  } else if (shape.entries && isRecord(value)) {
    for (const [key, child] of Object.entries(value)) {
      const known = Object.hasOwn(shape.entries, key) ? shape.entries[key] : undefined;
      if (known) yield* unknownFields(known, child, `${path}.${key}`);
      else if (key === "csi" && isRecord(child) && child.driver) yield `${path}.csi (the driver ${child.driver})`;
      else if (!asksForNothing(child, path)) yield `${path}.${key}`;
    }
  }
}

function* containerFields({ spec }: Pod, container: Container, path: string): Generator<string> {
  const { resources, restartPolicy, restartPolicyRules = [], securityContext, env = [] } = container;
  if (restartPolicy && !["Always", "OnFailure", "Never"].includes(restartPolicy)) yield `${path}.restartPolicy`;
  for (const [at, { action, exitCodes }] of restartPolicyRules.entries()) {
    if (action !== "Restart") yield `${path}.restartPolicyRules[${at}].action`;
    if (!["In", "NotIn"].includes(exitCodes?.operator ?? "")) yield `${path}.restartPolicyRules[${at}].exitCodes`;
  }
  // The API server checks these two, and a manifest may have them wrong.
  const procMounts = spec.hostUsers === false ? ["Default", "Unmasked"] : ["Default"];
  if (!procMounts.includes(securityContext?.procMount ?? "Default")) yield `${path}.securityContext.procMount`;
  for (const [at, { valueFrom }] of env.entries()) {
    const volumeName = valueFrom?.fileKeyRef?.volumeName;
    if (volumeName !== undefined && !spec.volumes?.some(({ name, emptyDir }) => emptyDir && name === volumeName))
      yield `${path}.env[${at}].valueFrom.fileKeyRef.volumeName, which is no emptyDir`;
  }
  for (const kind of ["limits", "requests"] as const) {
    for (const [name, amount] of Object.entries(resources?.[kind] ?? {})) {
      const isKnown = RESOURCES.some((known) => known === name) || isExtendedResource(name);
      if (!isKnown && amount !== "0") yield `${path}.resources.${kind}[${name}]`;
    }
  }
  const { startupProbe, livenessProbe, readinessProbe, lifecycle } = container;
  const hooks = { "lifecycle.postStart": lifecycle?.postStart, "lifecycle.preStop": lifecycle?.preStop };
  for (const [name, handler] of Object.entries({ startupProbe, livenessProbe, readinessProbe, ...hooks })) {
    if ((handler?.httpGet?.protocol || "HTTP1") !== "HTTP1") yield `${path}.${name}.httpGet.protocol`;
    if ((handler?.grpc?.mode || "Plaintext") !== "Plaintext") yield `${path}.${name}.grpc.mode`;
  }
  if (lifecycle?.stopSignal && !signalNumber(lifecycle.stopSignal)) yield `${path}.lifecycle.stopSignal`;
}

function* fields(pod: Pod): Generator<string> {
  const { spec, metadata } = pod;
  if (pod.unreadable) yield `the value of ${pod.unreadable}`;
  yield* unknownFields(PodSpecSchema, spec, "spec");
  if (spec.hostUsers === false && (spec.hostNetwork || spec.hostPID || spec.hostIPC))
    yield "spec.hostUsers: false beside a namespace of the host's";
  for (const kind of ["limits", "requests"] as const) {
    for (const name of Object.keys(spec.resources?.[kind] ?? {}))
      if (name !== "cpu" && name !== "memory") yield `spec.resources.${kind}[${name}]`;
  }
  for (const kind of ["initContainers", "containers", "ephemeralContainers"] as const) {
    for (const [at, container] of (spec[kind] ?? []).entries()) {
      yield* containerFields(pod, container, `spec.${kind}[${at}]`);
    }
  }
  for (const [at, { emptyDir }] of (spec.volumes ?? []).entries()) {
    if (emptyDir?.medium && emptyDir.medium !== "Memory") yield `spec.volumes[${at}].emptyDir.medium`;
  }
  for (const container of plannedContainers(pod)) {
    const key = appArmorAnnotation(container);
    if (metadata.annotations[key] && !appArmorOf(pod, container)) yield `metadata.annotations[${key}]`;
  }
}

/** A sentence that names the fields, if there are any. */
export function unsupportedFields(pod: Pod): string | undefined {
  const found = [...fields(pod)];
  return found.length > 0 ? `limpet does not support ${found.slice(0, 10).join(", ")}` : undefined;
}
