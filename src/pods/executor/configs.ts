/** What the runtime is told of a sandbox and of a container. */

import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type * as cri from "../../cri/messages.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import { unconfinable } from "../admission/predicates.ts";
import type { CgroupManager } from "../cgroups/cgroup-manager.ts";
import type { Host } from "../host/host.ts";
import { cgroupPath } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Start } from "../plan/steps.ts";
import { ANNOTATION } from "../spec/annotations.ts";
import { type Environment, expand } from "../spec/environment.ts";
import { hostnameOf, type Resolver, resolverOf } from "../spec/naming.ts";
import type { Pod } from "../spec/pod.ts";
import type { Limits } from "../spec/resources.ts";
import { containerSecurity, sandboxSecurity, sysctlsOf } from "../spec/security.ts";
import { CONFIG_SOURCE, hostPorts, POD_UID_LABEL } from "../spec/traits.ts";
import { containerResources, sandboxResources } from "./linux-resources.ts";

export interface ConfigParts {
  settings: Settings;
  resources: ResourceMonitor;
  host: Host;
  cgroups: CgroupManager;
}

function podLabels({ metadata }: Pod): Record<string, string> {
  const { name, namespace, uid } = metadata;
  return { "io.kubernetes.pod.name": name, "io.kubernetes.pod.namespace": namespace, [POD_UID_LABEL]: uid };
}

export async function sandboxConfig(
  { settings, host, cgroups }: ConfigParts,
  { pod, layout, manifest }: PodHandle,
  attempt: number,
  deviceResolver: Resolver | undefined,
): Promise<cri.SandboxConfig> {
  const { name, namespace, uid, labels, annotations } = pod.metadata;
  // That one is large, repeats the environment, and would come back with every list of sandboxes.
  const { "kubectl.kubernetes.io/last-applied-configuration": _, ...passedOn } = annotations;
  return {
    metadata: { name, namespace, uid, attempt },
    hostname: hostnameOf(pod, settings.clusterDomain),
    logDirectory: layout.logs,
    dns: resolverOf(pod, settings, deviceResolver),
    portMappings: hostPorts(pod),
    labels: { ...labels, ...podLabels(pod) },
    annotations: { ...passedOn, [CONFIG_SOURCE]: manifest ? "file" : "api" },
    linux: {
      cgroupParent: cgroupPath(cgroups.cgroupOf(pod)),
      security: sandboxSecurity(pod),
      sysctls: sysctlsOf(pod),
      ...sandboxResources(pod, await host.features(), settings),
    },
  };
}

export function logName(containerName: string, attempt: number): string {
  return join(containerName, `${attempt}.log`);
}

export async function containerConfig(
  { settings, host, resources }: ConfigParts,
  { pod, observed }: PodHandle,
  { container, attempt, crashes }: Start,
  image: cri.Image,
  env: Environment,
  inherited: Limits | undefined,
): Promise<cri.ContainerConfig> {
  const { name, targetContainerName } = container;
  const expandAll = (words: string[] = []): string[] => words.map((word) => expand(word, (key) => env.get(key)));
  const target = observed.runs.find((run) => run.name === targetContainerName && run.state === "running");
  if (targetContainerName && !target) throw new Error(`the target container ${targetContainerName} is not running`);
  const features = await host.features();
  // Static pods, ephemeral containers and pods that were admitted before a change of kernel come here unchecked.
  const unconfined = unconfinable(pod, [container], features.appArmor);
  if (unconfined) throw new Error(unconfined.message);
  const { seccompDefault, rootDir, kubeletDir } = settings;
  const hasOwnProfiles = kubeletDir === rootDir || (await host.files.list(join(rootDir, "seccomp"))).length > 0;
  const seccompFolder = join(hasOwnProfiles ? rootDir : kubeletDir, "seccomp");
  const node = { seccompDefault, seccompFolder, thermalThrottles: features.thermalThrottles };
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
      security: containerSecurity(pod, container, image, node, target?.id),
      resources: containerResources(pod, container, features, resources.capacity.memory || 1, settings, inherited),
    },
  };
}
