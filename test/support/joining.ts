/** What `kubeadm init` puts in a cluster so that nodes can join it. */
import { randomBytes } from "node:crypto";
import { stringify } from "yaml";
import type { Api, Json } from "./api.ts";
import { base64 } from "./kubeconfig.ts";
import { until } from "./wait.ts";

export const RBAC = "/apis/rbac.authorization.k8s.io/v1";
export const CLUSTER_INFO = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

/** The default group of `createBootstrapToken`, whose first certificate requests are approved automatically. */
const APPROVED_GROUP = "system:bootstrappers:kubeadm:default-node-token";

function binding(name: string, roleKind: string, role: string, subject: Json): Json {
  return { metadata: { name }, roleRef: { kind: roleKind, name: role }, subjects: [subject] };
}

/** Lets `subject` read one ConfigMap, which it also creates. */
async function publishConfigMap(api: Api, namespace: string, name: string, data: Json, subject: Json): Promise<void> {
  await api.create(`/api/v1/namespaces/${namespace}/configmaps`, { metadata: { name }, data });
  const rules = [{ apiGroups: [""], resources: ["configmaps"], resourceNames: [name], verbs: ["get"] }];
  await api.create(`${RBAC}/namespaces/${namespace}/roles`, { metadata: { name }, rules });
  await api.create(`${RBAC}/namespaces/${namespace}/rolebindings`, binding(name, "Role", name, subject));
}

export async function allowJoining(api: Api, server: string, ca: string): Promise<void> {
  const approval = "system:certificates.k8s.io:certificatesigningrequests";
  for (const [name, role, group] of [
    ["bootstrap", "system:node-bootstrapper", "system:bootstrappers"],
    ["approve-new", `${approval}:nodeclient`, APPROVED_GROUP],
    ["approve-renewal", `${approval}:selfnodeclient`, "system:nodes"],
  ] as const) {
    await api.create(`${RBAC}/clusterrolebindings`, binding(name, "ClusterRole", role, { kind: "Group", name: group }));
  }
  await until("the kube-public namespace", () => api.find("/api/v1/namespaces/kube-public"));
  const clusters = [{ name: "", cluster: { server, "certificate-authority-data": base64(ca) } }];
  const kubeconfig = stringify({ apiVersion: "v1", kind: "Config", clusters });
  await publishConfigMap(
    api,
    "kube-public",
    "cluster-info",
    { kubeconfig },
    { kind: "User", name: "system:anonymous" },
  );
}

/** The part of kubeadm's KubeletConfiguration that tells a joining node of the cluster's DNS. */
export function publishClusterDns(api: Api): Promise<void> {
  const kubelet = stringify({
    kind: "KubeletConfiguration",
    clusterDNS: ["10.96.0.10"],
    clusterDomain: "cluster.local",
  });
  return publishConfigMap(api, "kube-system", "kubelet-config", { kubelet }, { kind: "Group", name: "system:nodes" });
}

export interface TokenOptions {
  expires?: Date;
  /** With false, requests made with this token stay Pending until someone approves them. */
  autoApprove?: boolean;
  /** With false, returns before the controller manager has signed cluster-info for this token. */
  awaitSignature?: boolean;
}

/** Returns "id.secret". Its Secret is kube-system/bootstrap-token-ID. */
export async function createBootstrapToken(api: Api, options: TokenOptions = {}): Promise<string> {
  const { expires, autoApprove = true, awaitSignature = true } = options;
  const id = randomBytes(3).toString("hex");
  const secret = randomBytes(8).toString("hex");
  await api.create("/api/v1/namespaces/kube-system/secrets", {
    metadata: { name: `bootstrap-token-${id}` },
    type: "bootstrap.kubernetes.io/token",
    stringData: {
      "token-id": id,
      "token-secret": secret,
      "usage-bootstrap-authentication": "true",
      "usage-bootstrap-signing": "true",
      "auth-extra-groups": autoApprove ? APPROVED_GROUP : undefined,
      expiration: expires?.toISOString(),
    },
  });
  if (awaitSignature) {
    await until("cluster-info to be signed", async () => (await api.get(CLUSTER_INFO)).data[`jws-kubeconfig-${id}`]);
  }
  return `${id}.${secret}`;
}
