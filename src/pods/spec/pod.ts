/**
 * A Pod, with the defaults that the API server would give a manifest. Objects under `spec` keep the fields that are
 * not listed here, so that unsupported.ts can refuse them by name.
 */
import * as v from "valibot";
import { MetadataSchema } from "../../kube/objects.ts";
import { flag, Int, int, list, Quantities, Quantity, Strings, text } from "./fields.ts";
import { PodStatusSchema } from "./pod-status.ts";

const { looseObject: object, optional, string } = v;
const strings = list(string());
const Port = v.union([Int, string()]);
const NameValue = object({ name: string(), value: text });

const handler = {
  exec: optional(object({ command: optional(v.array(string()), []) })),
  httpGet: optional(
    object({ path: text, port: Port, host: text, scheme: text, protocol: text, httpHeaders: list(NameValue) }),
  ),
  tcpSocket: optional(object({ port: Port, host: text })),
  grpc: optional(object({ port: Int, service: text, mode: text })),
  sleep: optional(object({ seconds: Int })),
};
const HandlerSchema = object(handler);
const ProbeSchema = object({
  ...handler,
  initialDelaySeconds: int,
  timeoutSeconds: int,
  periodSeconds: int,
  successThreshold: int,
  failureThreshold: int,
  terminationGracePeriodSeconds: int,
});

const ProfileSchema = object({
  type: v.picklist(["RuntimeDefault", "Unconfined", "Localhost"]),
  localhostProfile: text,
});
const sharedSecurity = {
  runAsUser: int,
  runAsGroup: int,
  runAsNonRoot: flag,
  seLinuxOptions: optional(object({ user: text, role: text, type: text, level: text })),
  seccompProfile: optional(ProfileSchema),
  appArmorProfile: optional(ProfileSchema),
  /** Has no meaning on Linux. */
  windowsOptions: optional(v.unknown()),
};

const downward = {
  fieldRef: optional(object({ apiVersion: text, fieldPath: string() })),
  resourceFieldRef: optional(object({ containerName: text, resource: string(), divisor: optional(Quantity) })),
};
const named = { name: optional(string(), ""), optional: flag };
const KeyRef = optional(object({ ...named, key: string() }));
const FileKeyRefSchema = object({ volumeName: string(), path: string(), key: string(), optional: flag });
const Requirements = optional(object({ requests: Quantities, limits: Quantities }));
const PullPolicy = optional(v.picklist(["Always", "IfNotPresent", "Never"]));

const MountSchema = object({
  name: string(),
  mountPath: string(),
  readOnly: flag,
  recursiveReadOnly: text,
  subPath: text,
  subPathExpr: text,
  mountPropagation: optional(v.picklist(["None", "HostToContainer", "Bidirectional"])),
});

const ContainerSchema = object({
  name: string(),
  image: string(),
  imagePullPolicy: PullPolicy,
  command: strings,
  args: strings,
  workingDir: text,
  env: list(
    object({
      ...NameValue.entries,
      valueFrom: optional(
        object({ ...downward, configMapKeyRef: KeyRef, secretKeyRef: KeyRef, fileKeyRef: optional(FileKeyRefSchema) }),
      ),
    }),
  ),
  envFrom: list(object({ prefix: text, configMapRef: optional(object(named)), secretRef: optional(object(named)) })),
  ports: list(
    object({
      name: text,
      containerPort: Int,
      hostPort: int,
      hostIP: text,
      protocol: optional(v.picklist(["TCP", "UDP", "SCTP"]), "TCP"),
    }),
  ),
  resources: Requirements,
  resizePolicy: list(object({ resourceName: text, restartPolicy: text })),
  restartPolicy: text,
  restartPolicyRules: list(
    object({ action: text, exitCodes: optional(object({ operator: text, values: list(Int) })) }),
  ),
  volumeMounts: list(MountSchema),
  startupProbe: optional(ProbeSchema),
  livenessProbe: optional(ProbeSchema),
  readinessProbe: optional(ProbeSchema),
  lifecycle: optional(
    object({ postStart: optional(HandlerSchema), preStop: optional(HandlerSchema), stopSignal: text }),
  ),
  terminationMessagePath: optional(string(), "/dev/termination-log"),
  terminationMessagePolicy: optional(string(), "File"),
  securityContext: optional(
    object({
      ...sharedSecurity,
      capabilities: optional(object({ add: strings, drop: strings })),
      privileged: flag,
      readOnlyRootFilesystem: flag,
      allowPrivilegeEscalation: flag,
      procMount: text,
    }),
  ),
  stdin: flag,
  stdinOnce: flag,
  tty: flag,
  /** Ephemeral containers only. */
  targetContainerName: text,
});

const Mode = optional(v.pipe(Int, v.minValue(0), v.maxValue(0o777, "Expected a mode up to 511, which is 0o777")));
const keyItems = { optional: flag, items: list(object({ key: string(), path: string(), mode: Mode })) };
const downwardItems = { items: list(object({ path: string(), mode: Mode, ...downward })) };
const KeysSource = object({ ...keyItems, name: named.name });
const Requirement = object({ key: string(), operator: string(), values: strings });
const ProjectionSchema = object({
  configMap: optional(KeysSource),
  secret: optional(KeysSource),
  downwardAPI: optional(object(downwardItems)),
  serviceAccountToken: optional(object({ path: string(), audience: text, expirationSeconds: int })),
  clusterTrustBundle: optional(
    object({
      path: string(),
      name: text,
      signerName: text,
      labelSelector: optional(object({ matchLabels: optional(Strings), matchExpressions: list(Requirement) })),
      optional: flag,
    }),
  ),
  podCertificate: optional(
    object({
      signerName: string(),
      keyType: v.picklist(["RSA3072", "RSA4096", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"]),
      maxExpirationSeconds: int,
      credentialBundlePath: text,
      keyPath: text,
      certificateChainPath: text,
      userAnnotations: optional(Strings),
    }),
  ),
});
const VolumeSchema = object({
  name: string(),
  emptyDir: optional(object({ medium: text, sizeLimit: optional(Quantity) })),
  hostPath: optional(object({ path: string(), type: text })),
  configMap: optional(object({ ...KeysSource.entries, defaultMode: Mode })),
  secret: optional(object({ ...keyItems, secretName: named.name, defaultMode: Mode })),
  downwardAPI: optional(object({ ...downwardItems, defaultMode: Mode })),
  projected: optional(object({ sources: v.nullish(v.array(ProjectionSchema)), defaultMode: Mode })),
  persistentVolumeClaim: optional(object({ claimName: string(), readOnly: flag })),
  image: optional(object({ reference: optional(string(), ""), pullPolicy: PullPolicy })),
  /** A controller makes the claim. */
  ephemeral: optional(object({ volumeClaimTemplate: optional(v.unknown()) })),
});

const Term = object({ matchExpressions: list(Requirement), matchFields: list(Requirement) });
export const NodeSelectorSchema = object({ nodeSelectorTerms: v.array(Term) });
const schedulers = optional(v.unknown());

export const PodSpecSchema = object({
  containers: v.array(ContainerSchema),
  initContainers: list(ContainerSchema),
  ephemeralContainers: list(ContainerSchema),
  volumes: list(VolumeSchema),
  restartPolicy: optional(v.picklist(["Always", "OnFailure", "Never"]), "Always"),
  terminationGracePeriodSeconds: optional(Int, 30),
  activeDeadlineSeconds: int,
  readinessGates: list(object({ conditionType: string() })),
  imagePullSecrets: list(object({ name: text })),
  serviceAccountName: text,
  serviceAccount: text,
  automountServiceAccountToken: flag,
  enableServiceLinks: flag,
  runtimeClassName: text,
  overhead: Quantities,
  resources: Requirements,
  os: optional(object({ name: string() })),
  priority: int,
  priorityClassName: text,

  hostNetwork: flag,
  hostPID: flag,
  hostIPC: flag,
  hostUsers: flag,
  shareProcessNamespace: flag,
  hostname: text,
  hostnameOverride: text,
  subdomain: text,
  setHostnameAsFQDN: flag,
  hostAliases: list(object({ ip: string(), hostnames: strings })),
  dnsPolicy: optional(v.picklist(["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]), "ClusterFirst"),
  dnsConfig: optional(object({ nameservers: strings, searches: strings, options: list(NameValue) })),
  securityContext: optional(
    object({
      ...sharedSecurity,
      fsGroup: int,
      supplementalGroups: list(Int),
      supplementalGroupsPolicy: optional(v.picklist(["Merge", "Strict"])),
      sysctls: list(object({ name: string(), value: string() })),
      fsGroupChangePolicy: text,
      /** It bears only on kinds of volume that are refused. */
      seLinuxChangePolicy: text,
    }),
  ),

  nodeName: text,
  nodeSelector: optional(Strings),
  tolerations: list(object({ key: text, operator: text, value: text, effect: text, tolerationSeconds: int })),
  affinity: optional(
    object({
      nodeAffinity: optional(
        object({
          requiredDuringSchedulingIgnoredDuringExecution: optional(NodeSelectorSchema),
          preferredDuringSchedulingIgnoredDuringExecution: schedulers,
        }),
      ),
      podAffinity: schedulers,
      podAntiAffinity: schedulers,
    }),
  ),
  schedulerName: schedulers,
  schedulingGates: schedulers,
  preemptionPolicy: schedulers,
  topologySpreadConstraints: schedulers,
  workloadRef: schedulers,
  schedulingGroup: schedulers,
  evictionResponders: schedulers,
});

export const PodSchema = v.object({
  metadata: v.object({
    ...MetadataSchema.entries,
    namespace: optional(string(), "default"),
    labels: optional(Strings, {}),
    annotations: optional(Strings, {}),
    generation: int,
    deletionGracePeriodSeconds: int,
  }),
  spec: PodSpecSchema,
  status: optional(PodStatusSchema, {}),
  /** The field that kept the spec from being read, in which case `spec` is an empty stand-in. */
  unreadable: text,
});

/** A pod from the API server. One with a value from a newer Kubernetes must not cost the list that it came in. */
export const BoundPodSchema = v.pipe(
  v.object({ metadata: v.unknown(), spec: v.unknown(), status: optional(v.unknown()) }),
  v.transform((object): Pod => {
    const parsed = v.safeParse(PodSchema, object, { abortEarly: true });
    if (parsed.success) return parsed.output;
    const unreadable = (v.getDotPath(parsed.issues[0]) ?? "spec").replace(/\.(\d+)/g, "[$1]");
    return v.parse(PodSchema, { ...object, spec: { containers: [] }, unreadable });
  }),
);

export type Pod = v.InferOutput<typeof PodSchema>;
export type Container = v.InferOutput<typeof ContainerSchema>;
export type FileKeyRef = v.InferOutput<typeof FileKeyRefSchema>;
export type VolumeMount = v.InferOutput<typeof MountSchema>;
export type Handler = v.InferOutput<typeof HandlerSchema>;
export type Probe = v.InferOutput<typeof ProbeSchema>;
export type Profile = v.InferOutput<typeof ProfileSchema>;
export type Volume = v.InferOutput<typeof VolumeSchema>;
export type Projection = v.InferOutput<typeof ProjectionSchema>;
export type NodeSelector = v.InferOutput<typeof NodeSelectorSchema>;
export type Requirement = v.InferOutput<typeof Requirement>;
export type Downward = Pick<NonNullable<NonNullable<Volume["downwardAPI"]>["items"]>[number], keyof typeof downward>;
