/** What the runtime is told of a sandbox and of a container. */
import { join } from "node:path";
import type * as cri from "../../cri/messages.ts";
import { reasonOf } from "../../system/errors.ts";
import { unconfinable } from "../admission/predicates.ts";
import { cgroupPath } from "../host/host.ts";
import type { PodState } from "../managed-pod.ts";
import type { Start } from "../plan/planner.ts";
import { POD_UID_LABEL } from "../pleg.ts";
import { type Environment, expand } from "../spec/environment.ts";
import { hostnameOf, parseResolvConf, type Resolver, resolverOf } from "../spec/naming.ts";
import type { Pod } from "../spec/pod.ts";
import { containerSecurity, sandboxSecurity, sysctlsOf } from "../spec/security.ts";
import { CONFIG_SOURCE, hostPorts } from "../spec/traits.ts";
import { containerResources, sandboxResources } from "./linux-resources.ts";

/** What a container carries, so that an agent that starts afresh can adopt it. These names must never change. */
export const ANNOTATION = {
  image: "limpet/image",
  crashes: "limpet/crashes",
  grace: "io.kubernetes.pod.terminationGracePeriod",
} as const;

function podLabels({ metadata }: Pod): Record<string, string> {
  const { name, namespace, uid } = metadata;
  return { "io.kubernetes.pod.name": name, "io.kubernetes.pod.namespace": namespace, [POD_UID_LABEL]: uid };
}

/** A file of the device's, such as its resolv.conf. */
export async function readDeviceFile({ context }: PodState, path: string): Promise<string> {
  try {
    return (await context.system.disk.read(path, 1 << 20)).toString();
  } catch (error) {
    // On a device that boots with no network, resolv.conf may be a link to a file that is not there yet.
    context.log.warn("cannot read a file for a pod", { file: path, cause: reasonOf(error) });
    return "";
  }
}

/** A sandbox keeps its resolver for life, and one made at boot may come before the network has named any server. */
async function deviceResolver(state: PodState): Promise<Resolver | undefined> {
  const { record, context } = state;
  if (!context.settings.resolvConf) return undefined;
  const now = parseResolvConf(await readDeviceFile(state, context.settings.resolvConf));
  if (now.servers.length > 0) record.resolver = now;
  return record.resolver ?? now;
}

export async function sandboxConfig(state: PodState, attempt: number): Promise<cri.SandboxConfig> {
  const { pod, context, layout, record } = state;
  const { settings, allotment } = context;
  const { name, namespace, uid, labels, annotations } = pod.metadata;
  // That one is large, repeats the environment, and would come back with every list of sandboxes.
  const { "kubectl.kubernetes.io/last-applied-configuration": _, ...passedOn } = annotations;
  return {
    metadata: { name, namespace, uid, attempt },
    hostname: hostnameOf(pod, settings.clusterDomain),
    logDirectory: layout.logs,
    dns: resolverOf(pod, settings, await deviceResolver(state)),
    portMappings: hostPorts(pod),
    labels: { ...labels, ...podLabels(pod) },
    annotations: { ...passedOn, [CONFIG_SOURCE]: record.manifest ? "file" : "api" },
    linux: {
      cgroupParent: cgroupPath(allotment.cgroupOf(pod)),
      security: sandboxSecurity(pod),
      sysctls: sysctlsOf(pod),
      resources: sandboxResources(pod, await context.host.features()),
    },
  };
}

export function logName(containerName: string, attempt: number): string {
  return join(containerName, `${attempt}.log`);
}

export async function containerConfig(
  { pod, context, observed }: PodState,
  { container, attempt, crashes }: Start,
  image: cri.Image,
  env: Environment,
): Promise<cri.ContainerConfig> {
  const { name, targetContainerName } = container;
  const expandAll = (words: string[] = []): string[] => words.map((word) => expand(word, (key) => env.get(key)));
  const target = observed.runs.find((run) => run.name === targetContainerName && run.state === "running");
  if (targetContainerName && !target) throw new Error(`the target container ${targetContainerName} is not running`);
  const features = await context.host.features();
  // Static pods, ephemeral containers and pods that were admitted before a change of kernel come here unchecked.
  const unconfined = unconfinable(pod, [container], features.appArmor);
  if (unconfined) throw new Error(unconfined.message);
  return {
    metadata: { name, attempt },
    image: { image: image.id, userSpecifiedImage: container.image },
    command: expandAll(container.command),
    args: expandAll(container.args),
    workingDir: container.workingDir,
    envs: [...env].map(([key, value]) => ({ key, value })),
    labels: { ...podLabels(pod), "io.kubernetes.container.name": name },
    annotations: {
      [ANNOTATION.image]: container.image,
      [ANNOTATION.crashes]: String(crashes),
      [ANNOTATION.grace]: String(pod.spec.terminationGracePeriodSeconds),
      "io.kubernetes.container.restartCount": String(attempt),
    },
    logPath: logName(name, attempt),
    stdin: container.stdin,
    stdinOnce: container.stdinOnce,
    tty: container.tty,
    linux: {
      security: containerSecurity(pod, container, image, context.settings.rootDir, target?.id),
      resources: containerResources(
        pod,
        container,
        features,
        context.allotment.capacity.memoryBytes || 1,
        context.settings["memorySwap.swapBehavior"],
      ),
    },
  };
}
