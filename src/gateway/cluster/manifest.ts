/** All that a cluster needs to run the gateway, for `kubectl apply`. */
import { stringify } from "yaml";
import { NODES_GROUP } from "../../values/names.ts";
import type { PortRange } from "./port-table.ts";

export interface ManifestOptions {
  image: string;
  advertiseAddress: string;
  node: string | undefined;
  port: number;
  range: PortRange;
}

const NAMESPACE = "limpet-system";
const NAME = "limpet-gateway";
const RBAC = "rbac.authorization.k8s.io";
const LABELS = { "app.kubernetes.io/name": NAME };
/** The image has no user of its own. */
const NOBODY = 65532;

/** A role with one rule, and its binding. */
function grant(kind: "Role" | "ClusterRole", name: string, subject: object, rule: object): object[] {
  const metadata = { name, ...(kind === "Role" && { namespace: NAMESPACE }), labels: LABELS };
  const roleRef = { apiGroup: RBAC, kind, name };
  return [
    { apiVersion: `${RBAC}/v1`, kind, metadata, rules: [{ apiGroups: [""], ...rule }] },
    { apiVersion: `${RBAC}/v1`, kind: `${kind}Binding`, metadata, roleRef, subjects: [subject] },
  ];
}

function podSpec({ image, advertiseAddress, node, port, range }: ManifestOptions): object {
  const container = {
    name: "gateway",
    image,
    args: [
      "gateway",
      `--advertise-address=${advertiseAddress}`,
      `--port=${port}`,
      `--port-range=${range.first}-${range.last}`,
    ],
    ports: [{ name: "http", containerPort: port }],
    readinessProbe: { httpGet: { path: "/readyz", port }, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 10 },
    livenessProbe: { httpGet: { path: "/healthz", port }, timeoutSeconds: 5 },
    resources: { requests: { cpu: "10m", memory: "32Mi" }, limits: { memory: "512Mi" } },
    securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: ["ALL"] } },
  };
  return {
    serviceAccountName: NAME,
    hostNetwork: true,
    // It has nowhere else to go, so no taint should evict it.
    ...(node && { nodeName: node, tolerations: [{ operator: "Exists" }] }),
    securityContext: {
      runAsNonRoot: true,
      runAsUser: NOBODY,
      runAsGroup: NOBODY,
      seccompProfile: { type: "RuntimeDefault" },
    },
    containers: [container],
  };
}

export function manifestText(options: ManifestOptions): string {
  const { port } = options;
  const metadata = { name: NAME, namespace: NAMESPACE, labels: LABELS };
  const account = { kind: "ServiceAccount", name: NAME, namespace: NAMESPACE };
  const nodes = { kind: "Group", apiGroup: RBAC, name: NODES_GROUP };
  const objects = [
    {
      apiVersion: "v1",
      kind: "Namespace",
      // No lower level of Pod Security allows the host's network.
      metadata: { name: NAMESPACE, labels: { "pod-security.kubernetes.io/enforce": "privileged" } },
    },
    { apiVersion: "v1", kind: "ServiceAccount", metadata },
    ...grant("ClusterRole", NAME, account, { resources: ["nodes"], verbs: ["list", "watch"] }),
    ...grant("Role", NAME, account, { resources: ["configmaps"], verbs: ["list", "create", "update"] }),
    ...grant("Role", `${NAME}-devices`, nodes, {
      resources: ["services/proxy"],
      resourceNames: [`${NAME}:${port}`],
      verbs: ["get"],
    }),
    { apiVersion: "v1", kind: "Service", metadata, spec: { selector: LABELS, ports: [{ name: "http", port }] } },
    {
      apiVersion: "apps/v1",
      kind: "Deployment",
      metadata,
      spec: {
        // Two cannot share the host's ports.
        replicas: 1,
        strategy: { type: "Recreate" },
        selector: { matchLabels: LABELS },
        template: { metadata: { labels: LABELS }, spec: podSpec(options) },
      },
    },
  ];
  // kubectl reads YAML 1.1, in which a node named "no" or "on" must be quoted.
  const documents = objects.map((object) => stringify(object, { aliasDuplicateObjects: false, version: "1.1" }));
  return `# Give each device: --gateway ${NAMESPACE}/${NAME}:${port}\n${documents.join("---\n")}`;
}
