/** What would become of a pod after a reboot with no network. */

import type { Settings } from "../config/settings.ts";
import type { ObjectStore } from "./checkpoint/object-store.ts";
import { keyOfReference, keyOfServices, type PodRecord, sharedKey } from "./checkpoint/record.ts";
import { isTerminal } from "./pod-api.ts";
import type { PodNetwork } from "./pod-network.ts";
import type { RuntimeMonitor } from "./runtime/runtime-monitor.ts";
import { own } from "./spec/fields.ts";
import { wantsClusterDns } from "./spec/naming.ts";
import type { Pod } from "./spec/pod.ts";
import { extendedResources } from "./spec/resources.ts";
import { podRestartPolicy } from "./spec/restart-policy.ts";
import {
  certificateKey,
  environmentReferences,
  isClaim,
  mountedVolumes,
  plannedContainers,
  projectionOf,
  volumeReferences,
} from "./spec/traits.ts";

export interface ForecastParts {
  settings: Pick<Settings, "checkpointSecrets" | "devices" | "clusterDNS">;
  checkpoints: { objects: Pick<ObjectStore, "isStored" | "latest"> };
  runtimeMonitor: Pick<RuntimeMonitor, "facts">;
  podNetwork?: Pick<PodNetwork, "offlineRisk" | "servicesOnlyOf"> | undefined;
}

/** Whether it would be started, and whether it then has all that it may need. */
export type Forecast = { starts: true; survives: true } | { starts: boolean; survives: false; reason: string };

export interface PodState {
  record: PodRecord;
  isEnding: boolean;
  isCheckpointed: boolean;
}

/** Why the pod would not start. */
function obstacle({ settings, checkpoints }: ForecastParts, state: PodState): string | undefined {
  const { record } = state;
  const { pod, read } = record;
  const isStored = (key: string): boolean => read[key] === true && checkpoints.objects.isStored(sharedKey(pod, key));
  if (state.isEnding) return isTerminal(pod.status) ? "it has finished" : "it is being stopped";
  if (podRestartPolicy(pod) === "Never") return "its restartPolicy is Never";
  for (const reference of [...volumeReferences(pod), ...environmentReferences(pod)]) {
    const key = keyOfReference(reference);
    if (isStored(key) || (read[key] === false && reference.optional)) continue;
    return reference.kind === "Secret" && !settings.checkpointSecrets
      ? `it needs the Secret ${reference.name}, and checkpointSecrets is off`
      : `the ${reference.kind} ${reference.name} has not been ${read[key] ? "stored" : "read"}`;
  }
  for (const volume of mountedVolumes(pod)) {
    for (const source of volume.projected?.sources ?? []) {
      const key = certificateKey(volume.name, source);
      if (source.clusterTrustBundle && own(record.trustBundles, key) === undefined)
        return `the trust bundle ${key} has not been read`;
      if (source.podCertificate && !own(record.podCertificates, key))
        return `its certificate ${key} is not stored, which takes checkpointSecrets`;
    }
  }
  const unread = mountedVolumes(pod).find((volume) => isClaim(volume) && !own(record.claims, volume.name));
  if (unread) return `the claim of its volume ${unread.name} has not been read`;
  for (const container of plannedContainers(pod)) {
    const given = (record.devices ?? []).filter((held) => held.container === container.name);
    const lacking = extendedResources([container]).find((name) => !given.some(({ resource }) => resource === name));
    if (lacking) return `it has not yet been given ${lacking}`;
  }
  const absent = plannedContainers(pod).find(({ image }) => !record.images.includes(image));
  if (absent) return `it has not yet run the image ${absent.image}`;
  if (record.manifest) return undefined;
  if (!isStored(keyOfServices(pod))) return "the Services have not been stored";
  return state.isCheckpointed ? undefined : "its checkpoint has not been written";
}

/** Only its program knows whether it uses the token that it mounts. */
function tokenRisk({ pod, tokens = {} }: PodRecord): string | undefined {
  const mounted = mountedVolumes(pod).flatMap((volume) =>
    (projectionOf(volume)?.sources ?? []).flatMap(({ serviceAccountToken: token }) =>
      token ? [{ ...token, isStored: own(tokens, `${volume.name}/${token.path}`) !== undefined }] : [],
    ),
  );
  if (mounted.some(({ isStored }) => !isStored)) return "it may need its token, which is not stored, or the API server";
  if (mounted.some(({ audience }) => !audience)) return "it mounts a token, so it may need the API server";
  return mounted.length > 0 ? "its stored token may have expired by then" : undefined;
}

function pluginRisk({ settings }: ForecastParts, { devices = [] }: PodRecord): string | undefined {
  const fromPlugin = devices.find(({ resource, ids }) => ids.length > 0 && !own(settings.devices, resource));
  return fromPlugin && `it needs the device plugin of ${fromPlugin.resource}, which must return too`;
}

/** kube-proxy and the cluster's DNS learn of Services from the API server, so no name or ClusterIP works offline. */
function serviceRisk({ settings, checkpoints }: ForecastParts, { pod }: PodRecord): string | undefined {
  const ownServers = pod.spec.dnsConfig?.nameservers ?? [];
  if (settings.clusterDNS.some((server) => wantsClusterDns(pod) || ownServers.includes(server)))
    return "it may use a Service by name, and the cluster's DNS needs the API server";
  const variables = checkpoints.objects.latest(sharedKey(pod, keyOfServices(pod)))?.content.text ?? {};
  const isLinked = Object.keys(variables).some((name) => /(?<!^KUBERNETES)_SERVICE_HOST$/.test(name));
  return isLinked ? "it may use a Service by its variables, and a ClusterIP needs the API server" : undefined;
}

/** The CNI project's own plugins that need neither the cluster nor a server on the network. */
const LOCAL_PLUGINS = new Set("bandwidth bridge firewall host-local loopback portmap ptp static tuning".split(" "));

function networkRisk({ runtimeMonitor }: ForecastParts, { pod }: PodRecord): string | undefined {
  if (pod.spec.hostNetwork) return undefined;
  const plugins = runtimeMonitor.facts?.networkPlugins;
  if (!plugins) return "its CNI plugin, which the runtime does not name, may need the network";
  const other = plugins.find((name) => !LOCAL_PLUGINS.has(name));
  return other && `its CNI plugin ${other} may need the network`;
}

export function forecast(parts: ForecastParts, state: PodState): Forecast {
  const { record } = state;
  const cannotStart = obstacle(parts, state);
  const reason =
    cannotStart ??
    tokenRisk(record) ??
    pluginRisk(parts, record) ??
    (parts.podNetwork?.offlineRisk
      ? parts.podNetwork.offlineRisk(record.pod)
      : (serviceRisk(parts, record) ?? networkRisk(parts, record)));
  return reason ? { starts: !cannotStart, survives: false, reason } : { starts: true, survives: true };
}

/** `lost` are the Services whose pods would not start. A pod may use those of its namespace, and those that it names. */
export function withLostServices(alone: Forecast, pod: Pod, lost: { namespace: string; name: string }[]): Forecast {
  if (!alone.survives || lost.length === 0) return alone;
  const spec = JSON.stringify(pod.spec);
  const used = lost.find(
    ({ namespace, name }) => namespace === pod.metadata.namespace || spec.includes(`${name}.${namespace}`),
  );
  const reason = used && `it may use the Service ${used.namespace}/${used.name}, none of whose pods would start`;
  return reason ? { starts: true, survives: false, reason } : alone;
}
