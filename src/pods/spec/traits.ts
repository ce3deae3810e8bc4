/** Plain facts that follow from a pod's spec. */
import type { Container, Pod, Projection, Volume, VolumeMount } from "./pod.ts";

export const POD_UID_LABEL = "io.kubernetes.pod.uid";
export const CONFIG_SOURCE = "kubernetes.io/config.source";
export const CONFIG_HASH = "kubernetes.io/config.hash";
export const CONFIG_MIRROR = "kubernetes.io/config.mirror";

const SYSTEM_CRITICAL_PRIORITY = 2_000_000_000;

export function fullName({ metadata }: Pod): string {
  return `${metadata.namespace}/${metadata.name}`;
}

/** Init containers, then ordinary ones: those that count towards a pod's resources and readiness. */
export function plannedContainers({ spec }: Pod): Container[] {
  return [...(spec.initContainers ?? []), ...spec.containers];
}

export function allContainers(pod: Pod): Container[] {
  return [...plannedContainers(pod), ...(pod.spec.ephemeralContainers ?? [])];
}

/** For an init container. */
export function isSidecar(container: Container): boolean {
  return container.restartPolicy === "Always";
}

export function hasCriticalPriority({ spec }: Pod): boolean {
  return (spec.priority ?? 0) >= SYSTEM_CRITICAL_PRIORITY;
}

export interface HostPort {
  protocol: "TCP" | "UDP" | "SCTP";
  containerPort: number;
  hostPort: number;
  hostIp: string;
}

export function hostPorts(pod: Pod): HostPort[] {
  return [...(pod.spec.initContainers ?? []).filter(isSidecar), ...pod.spec.containers]
    .flatMap((container) => container.ports ?? [])
    .map(({ protocol, containerPort, hostPort, hostIP }) => ({
      protocol,
      containerPort,
      hostPort: hostPort || (pod.spec.hostNetwork ? containerPort : 0),
      hostIp: hostIP ?? "",
    }))
    .filter((port) => port.hostPort > 0);
}

/** A volume that no container mounts keeps none from starting. */
export function mountedVolumes(pod: Pod): Volume[] {
  const mounts = plannedContainers(pod).flatMap(({ volumeMounts = [] }) => volumeMounts);
  return (pod.spec.volumes ?? []).filter(({ name }) => mounts.some((mount) => mount.name === name));
}

export function mountPathOf({ mountPath }: VolumeMount): string {
  return mountPath.replace(/^\/?/, "/");
}

/** For a mount of an image volume: the container, as if that were its image, which is how it is pulled. */
export function volumeImageOf({ spec }: Pod, container: Container, mount: VolumeMount): Container | undefined {
  const source = spec.volumes?.find(({ name }) => name === mount.name)?.image;
  return source && { ...container, image: source.reference, imagePullPolicy: source.pullPolicy };
}

/** The containers, and one more for each image that one of them mounts. */
export function withVolumeImages(pod: Pod, containers: Container[]): Container[] {
  return containers.flatMap((each) => [
    each,
    ...(each.volumeMounts ?? []).flatMap((mount) => volumeImageOf(pod, each, mount) ?? []),
  ]);
}

export function isClaim({ persistentVolumeClaim, ephemeral }: Volume): boolean {
  return Boolean(persistentVolumeClaim ?? ephemeral);
}

/** Every kind of volume whose files limpet writes, as the sources of a projected one. */
export function projectionOf(volume: Volume): { sources: Projection[]; defaultMode: number } | undefined {
  const { configMap, secret, downwardAPI, projected } = volume;
  const kind = configMap ?? secret ?? downwardAPI ?? projected;
  if (!kind) return undefined;
  const single = { configMap, downwardAPI, secret: secret && { ...secret, name: secret.secretName } };
  return { sources: projected ? (projected.sources ?? []) : [single], defaultMode: kind.defaultMode ?? 0o644 };
}

/** Names a source of certificates in the checkpoint. */
export function certificateKey(volumeName: string, { clusterTrustBundle, podCertificate: own }: Projection): string {
  return `${volumeName}/${clusterTrustBundle?.path || own?.credentialBundlePath || own?.keyPath || own?.certificateChainPath}`;
}

export interface Reference {
  kind: "ConfigMap" | "Secret";
  name: string;
  optional?: boolean | undefined;
}

type Named = Omit<Reference, "kind"> | undefined;

/** The reference in a pair of fields of which at most one is set. */
export function referenceIn(configMap: Named, secret: Named): Reference | undefined {
  const source = configMap ?? secret;
  return source && { kind: configMap ? "ConfigMap" : "Secret", name: source.name, optional: source.optional };
}

export function volumeReferences({ spec }: Pod): Reference[] {
  return (spec.volumes ?? [])
    .flatMap((volume) => projectionOf(volume)?.sources ?? [])
    .flatMap((source) => referenceIn(source.configMap, source.secret) ?? []);
}

export function environmentReferences(pod: Pod): Reference[] {
  return plannedContainers(pod).flatMap(({ env = [], envFrom = [] }) => [
    ...envFrom.flatMap((source) => referenceIn(source.configMapRef, source.secretRef) ?? []),
    ...env.flatMap(({ valueFrom }) => referenceIn(valueFrom?.configMapKeyRef, valueFrom?.secretKeyRef) ?? []),
  ]);
}

export function containerNamed(pod: Pod, name: string): Container | undefined {
  return allContainers(pod).find((container) => container.name === name);
}
