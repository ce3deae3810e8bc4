/** The part of CRI v1 (package runtime.v1 in kubernetes/cri-api) that limpet uses. Times are in nanoseconds. */
import * as pb from "./codec.ts";

const { bool, boxed, enumeration, int32, int64, message, optional, repeated, string, stringMap } = pb;
const strings = repeated(string);
const maybeInt = boxed(int64);

const NamespaceMode = enumeration("pod", "container", "node", "target");
const IdMappings = repeated(message({ hostId: [1, int64], containerId: [2, int64], length: [3, int64] }));
const Namespaces = message({
  network: [1, NamespaceMode],
  pid: [2, NamespaceMode],
  ipc: [3, NamespaceMode],
  targetId: [4, string],
  user: [5, optional(message({ mode: [1, NamespaceMode], uids: [2, IdMappings], gids: [3, IdMappings] }))],
});
const SeLinux = message({ user: [1, string], role: [2, string], type: [3, string], level: [4, string] });
const Profile = message({
  type: [1, enumeration("RuntimeDefault", "Unconfined", "Localhost")],
  localhostRef: [2, string],
});
const GroupsPolicy = enumeration("Merge", "Strict");
export const Resources = message({
  cpuPeriod: [1, int64],
  cpuQuota: [2, int64],
  cpuShares: [3, int64],
  memoryLimitBytes: [4, int64],
  oomScoreAdj: [5, int64],
  unified: [9, stringMap],
  memorySwapLimitBytes: [10, int64],
});

const SandboxMetadata = message({ name: [1, string], uid: [2, string], namespace: [3, string], attempt: [4, int32] });
const SandboxSecurity = message({
  namespaces: [1, Namespaces],
  seLinux: [2, SeLinux],
  runAsUser: [3, maybeInt],
  supplementalGroups: [5, repeated(int64)],
  privileged: [6, bool],
  runAsGroup: [8, maybeInt],
  seccomp: [9, Profile],
  supplementalGroupsPolicy: [11, GroupsPolicy],
});
const PortMapping = message({
  protocol: [1, enumeration("TCP", "UDP", "SCTP")],
  containerPort: [2, int32],
  hostPort: [3, int32],
  hostIp: [4, string],
});
const LinuxSandbox = message({
  cgroupParent: [1, string],
  security: [2, SandboxSecurity],
  sysctls: [3, stringMap],
  overhead: [4, Resources],
  resources: [5, Resources],
});
export const SandboxConfig = message({
  metadata: [1, SandboxMetadata],
  hostname: [2, string],
  logDirectory: [3, string],
  dns: [4, message({ servers: [1, strings], searches: [2, strings], options: [3, strings] })],
  portMappings: [5, repeated(PortMapping)],
  labels: [6, stringMap],
  annotations: [7, stringMap],
  linux: [8, LinuxSandbox],
});

export const SandboxState = enumeration("ready", "notready");
export const Sandbox = message({
  id: [1, string],
  metadata: [2, SandboxMetadata],
  state: [3, SandboxState],
  labels: [5, stringMap],
  annotations: [6, stringMap],
});
export const SandboxStatus = message({
  state: [3, SandboxState],
  network: [5, message({ ip: [1, string], additionalIps: [2, repeated(message({ ip: [1, string] }))] })],
  linux: [6, message({ namespaces: [1, message({ options: [2, Namespaces] })] })],
});

export const ImageSpec = message({ image: [1, string], userSpecifiedImage: [18, string] });
export const Image = message({
  id: [1, string],
  repoTags: [2, strings],
  repoDigests: [3, strings],
  sizeBytes: [4, int64],
  uid: [5, maybeInt],
  username: [6, string],
  pinned: [8, bool],
});
export const Auth = message({
  username: [1, string],
  password: [2, string],
  identityToken: [5, string],
  registryToken: [6, string],
});
export const Filesystem = message({
  mountpoint: [2, boxed(string)],
  usedBytes: [3, maybeInt],
  usedInodes: [4, maybeInt],
});

const ContainerMetadata = message({ name: [1, string], attempt: [2, int32] });
export const Mount = message({
  containerPath: [1, string],
  hostPath: [2, string],
  readOnly: [3, bool],
  seLinuxRelabel: [4, bool],
  propagation: [5, enumeration("None", "HostToContainer", "Bidirectional")],
  uidMappings: [6, IdMappings],
  gidMappings: [7, IdMappings],
  recursiveReadOnly: [8, bool],
  /** In place of `hostPath`. */
  image: [9, optional(ImageSpec)],
  imageSubPath: [10, string],
});
const ContainerSecurity = message({
  capabilities: [1, message({ add: [1, strings], drop: [2, strings] })],
  privileged: [2, bool],
  namespaces: [3, Namespaces],
  seLinux: [4, SeLinux],
  runAsUser: [5, maybeInt],
  runAsUsername: [6, string],
  readOnlyRootfs: [7, bool],
  supplementalGroups: [8, repeated(int64)],
  /** What runtimes from before field 16 read. */
  appArmorName: [9, string],
  noNewPrivileges: [11, bool],
  runAsGroup: [12, maybeInt],
  maskedPaths: [13, strings],
  readOnlyPaths: [14, strings],
  seccomp: [15, Profile],
  appArmor: [16, Profile],
  supplementalGroupsPolicy: [17, GroupsPolicy],
});
export const ContainerConfig = message({
  metadata: [1, ContainerMetadata],
  image: [2, ImageSpec],
  command: [3, strings],
  args: [4, strings],
  workingDir: [5, string],
  envs: [6, repeated(pb.KeyValue)],
  mounts: [7, repeated(Mount)],
  devices: [8, repeated(message({ containerPath: [1, string], hostPath: [2, string], permissions: [3, string] }))],
  labels: [9, stringMap],
  annotations: [10, stringMap],
  /** Relative to the sandbox's log directory. */
  logPath: [11, string],
  stdin: [12, bool],
  stdinOnce: [13, bool],
  tty: [14, bool],
  linux: [15, message({ resources: [1, Resources], security: [2, ContainerSecurity] })],
  cdiDevices: [17, repeated(message({ name: [1, string] }))],
  /** As `signalNumber` gives it. */
  stopSignal: [18, int32],
});

export const ContainerState = enumeration("created", "running", "exited", "unknown");
/** Listed at each of the PLEG's polls, so it leaves out the labels and annotations, which are most of the bytes. */
export const Container = message({ id: [1, string], sandboxId: [2, string], state: [6, ContainerState] });
const LinuxUser = message({ uid: [1, int64], gid: [2, int64], supplementalGroups: [3, pb.packedInts] });
export const ContainerStatus = message({
  id: [1, string],
  metadata: [2, ContainerMetadata],
  state: [3, ContainerState],
  startedAt: [5, int64],
  finishedAt: [6, int64],
  exitCode: [7, int32],
  image: [8, ImageSpec],
  imageRef: [9, string],
  reason: [10, string],
  message: [11, string],
  annotations: [13, stringMap],
  mounts: [14, repeated(Mount)],
  logPath: [15, string],
  user: [18, message({ linux: [1, optional(LinuxUser)] })],
  stopSignal: [19, int32],
});

const Cpu = message({ timestamp: [1, int64], usageCoreNanoSeconds: [2, maybeInt] });
const Memory = message({ timestamp: [1, int64], workingSetBytes: [2, maybeInt] });
export const ContainerStats = message({
  attributes: [1, message({ id: [1, string], metadata: [2, ContainerMetadata], labels: [3, stringMap] })],
  cpu: [2, optional(Cpu)],
  memory: [3, optional(Memory)],
  writableLayer: [4, Filesystem],
});
export const SandboxStats = message({
  attributes: [1, message({ id: [1, string], metadata: [2, SandboxMetadata] })],
  linux: [2, message({ cpu: [1, optional(Cpu)], memory: [2, optional(Memory)] })],
});

export const RuntimeCondition = message({
  type: [1, string],
  status: [2, bool],
  reason: [3, string],
  message: [4, string],
});

export type SandboxConfig = pb.Encodable<typeof SandboxConfig>;
export type ContainerConfig = pb.Encodable<typeof ContainerConfig>;
export type ContainerSecurity = pb.Encodable<typeof ContainerSecurity>;
export type Profile = pb.Encodable<typeof Profile>;
export type Mount = pb.Encodable<typeof Mount>;
export type Auth = pb.Encodable<typeof Auth>;
export type Sandbox = pb.Decoded<typeof Sandbox>;
export type Image = pb.Decoded<typeof Image>;
export type ContainerState = pb.Decoded<typeof ContainerState>;
export type ContainerStats = pb.Decoded<typeof ContainerStats>;
