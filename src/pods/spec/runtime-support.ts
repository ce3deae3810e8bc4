/** What a pod asks for that only some runtimes do. Others may pass over it in silence, so it is never left to them. */
import type { Container, Pod } from "./pod.ts";

export interface RuntimeHandler {
  /** The default one has none. */
  name: string;
  features: { recursiveReadOnlyMounts: boolean; userNamespaces: boolean };
}

export interface RuntimeSupport {
  name: string;
  version: string;
  handlers: RuntimeHandler[];
}

/** CRI has no way to ask for these, so they go by the first release that does each. */
const SINCE: Record<string, Record<string, string>> = {
  imageVolumes: { containerd: "2.1", "cri-o": "1.31" },
  imageSubPaths: { containerd: "2.2", "cri-o": "1.33" },
  imageIdMappings: { containerd: "2.3" },
  stopSignals: { containerd: "2.3", "cri-o": "1.33" },
};

export function isAtLeast(version: string, least: string): boolean {
  const numbers = /\d+\.\d+/.exec(version)?.[0];
  return numbers !== undefined && Bun.semver.order(`${numbers}.0`, `${least}.0`) >= 0;
}

function has({ name, version }: RuntimeSupport, feature: string): boolean {
  const least = SINCE[feature]?.[name];
  return least !== undefined && isAtLeast(version, least);
}

export function mapsImageVolumes(runtime: RuntimeSupport | undefined): boolean {
  return runtime !== undefined && has(runtime, "imageIdMappings");
}

/** With no `handler`, as before a pod's RuntimeClass is read, any that has the feature counts. */
export function handlerHas(
  { handlers }: RuntimeSupport,
  handler: string | undefined,
  feature: keyof RuntimeHandler["features"],
): boolean {
  return handlers.some(({ name, features }) => name === (handler ?? name) && features[feature]);
}

function* lacking(pod: Pod, containers: Container[], runtime: RuntimeSupport, handler?: string): Generator<string> {
  if (pod.spec.hostUsers === false && !handlerHas(runtime, handler, "userNamespaces")) yield "spec.hostUsers: false";
  for (const { name, lifecycle, volumeMounts = [] } of containers) {
    if (lifecycle?.stopSignal && !has(runtime, "stopSignals")) yield `lifecycle.stopSignal (the container ${name})`;
    for (const mount of volumeMounts) {
      if (mount.recursiveReadOnly === "Enabled" && !handlerHas(runtime, handler, "recursiveReadOnlyMounts"))
        yield `recursiveReadOnly (the volume ${mount.name})`;
      if (!pod.spec.volumes?.some((volume) => volume.image && volume.name === mount.name)) continue;
      if (!has(runtime, "imageVolumes")) yield `image volumes (the volume ${mount.name})`;
      else if ((mount.subPath || mount.subPathExpr) && !has(runtime, "imageSubPaths"))
        yield `subPath in an image volume (the volume ${mount.name})`;
    }
  }
}

/** A sentence that names the fields, if there are any. */
export function unsupportedByRuntime(
  pod: Pod,
  containers: Container[],
  runtime: RuntimeSupport,
  handler: string | undefined,
): string | undefined {
  const found = [...new Set(lacking(pod, containers, runtime, handler))].slice(0, 10).join(", ");
  return found ? `the container runtime, ${runtime.name} ${runtime.version}, does not support ${found}` : undefined;
}

/** Volumes in memory, such as a token's, can be mapped from Linux 6.3. Red Hat has brought that to its older kernels. */
export function unsupportedByKernel({ spec }: Pod, kernelVersion: string): string | undefined {
  if (spec.hostUsers !== false || isAtLeast(kernelVersion, "6.3") || /\.el9/.test(kernelVersion)) return undefined;
  return `spec.hostUsers: false needs Linux 6.3, and the device has ${kernelVersion}`;
}
