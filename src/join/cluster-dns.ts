/** Finds the DNS that the cluster gives its pods. */
import * as v from "valibot";
import { type ClusterDns, ClusterDnsSchema } from "../config/stored-settings.ts";
import type { Api } from "../kube/api.ts";
import type { Query } from "../kube/paths.ts";
import { hasStatus } from "../kube/status-error.ts";
import { isRecord } from "../values/json.ts";
import { parseYamlDocuments } from "../values/yaml.ts";

const KUBE_SYSTEM = "/api/v1/namespaces/kube-system";

export function orRefused(error: unknown): undefined {
  if (!hasStatus(error, 401, 403, 404)) throw error;
}

const KubeletConfigMap = v.object({ data: v.object({ kubelet: v.string() }) });
const Services = v.object({
  items: v.array(v.object({ spec: v.object({ clusterIPs: v.optional(v.unknown()) }) })),
});

function publishedSettings(configMap: unknown): Record<string, unknown> {
  try {
    const bytes = Buffer.from(v.parse(KubeletConfigMap, configMap).data.kubelet);
    const [config] = parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "last-wins" });
    return isRecord(config) ? config : {};
  } catch {
    return {};
  }
}

/** What kubeadm gives its kubelets. Other clusters have only the DNS Service, which does not tell its domain. */
export async function clusterDns(api: Api, signal: AbortSignal): Promise<ClusterDns | undefined> {
  const get = (path: string, query: Query = {}): Promise<unknown> =>
    api.call({ method: "GET", path: KUBE_SYSTEM + path, query }, v.unknown(), signal).catch(orRefused);
  const published = publishedSettings(await get("/configmaps/kubelet-config"));
  const whole = v.safeParse(ClusterDnsSchema, { ...published, clusterDomain: published.clusterDomain ?? "" });
  if (whole.success) return whole.output;
  const clusterDomain = published.clusterDomain || undefined;
  // kubespray and RKE2 name the Service otherwise, and keep its label.
  for (const query of [{ fieldSelector: "metadata.name=kube-dns" }, { labelSelector: "k8s-app=kube-dns" }]) {
    const services = v.safeParse(Services, await get("/services", query));
    for (const { spec } of services.success ? services.output.items : []) {
      const found = v.safeParse(ClusterDnsSchema, { clusterDNS: spec.clusterIPs, clusterDomain });
      if (found.success) return found.output;
    }
  }
  return undefined;
}
