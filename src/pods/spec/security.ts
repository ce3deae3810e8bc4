/** Security contexts, in CRI's terms. */
import { join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type * as cri from "../../cri/messages.ts";
import type { Container, Pod, Profile } from "./pod.ts";
import { allContainers } from "./traits.ts";

type SandboxSecurity = NonNullable<NonNullable<cri.SandboxConfig["linux"]>["security"]>;

const inProc = (names: string): string[] => names.split(" ").map((name) => `/proc/${name}`);
const MASKED_PATHS = [
  ...inProc("acpi asound interrupts kcore keys latency_stats sched_debug scsi timer_list timer_stats"),
  "/sys/firmware",
  "/sys/devices/virtual/powercap",
];
const READ_ONLY_PATHS = inProc("bus fs irq sys sysrq-trigger");

/** Those that are namespaced and cannot harm another pod. */
const SAFE_SYSCTL =
  /^(kernel\.shm_rmid_forced|net\.ipv4\.(ip_(local_port_range|local_reserved_ports|unprivileged_port_start)|ping_group_range|tcp_(syncookies|fin_timeout|keepalive_(time|intvl|probes)|[rw]mem|slow_start_after_idle|notsent_lowat)))$/;

export function sysctlsOf({ spec }: Pod): Record<string, string> {
  const sysctls = spec.securityContext?.sysctls ?? [];
  return Object.fromEntries(sysctls.map(({ name, value }) => [name.replaceAll("/", "."), value]));
}

/** Each of `allowed` is a name, or a prefix and `*`. */
export function forbiddenSysctl(pod: Pod, allowed: string[]): string | undefined {
  for (const name of Object.keys(sysctlsOf(pod))) {
    const isAllowed = allowed.some((it) => (it.endsWith("*") ? name.startsWith(it.slice(0, -1)) : name === it));
    if (!isAllowed && !SAFE_SYSCTL.test(name)) return `forbidden sysctl: "${name}" not allowlisted`;
    const [namespace, shared] = name.startsWith("net.") ? ["net", pod.spec.hostNetwork] : ["ipc", pod.spec.hostIPC];
    if (shared) return `forbidden sysctl: "${name}" not allowed with host ${namespace} enabled`;
  }
  return undefined;
}

function common({
  spec,
}: Pod): Pick<SandboxSecurity, "namespaces" | "supplementalGroups" | "supplementalGroupsPolicy"> {
  const { fsGroup, supplementalGroups = [], supplementalGroupsPolicy } = spec.securityContext ?? {};
  return {
    namespaces: {
      network: spec.hostNetwork ? "node" : "pod",
      ipc: spec.hostIPC ? "node" : "pod",
      pid: spec.hostPID ? "node" : spec.shareProcessNamespace ? "pod" : "container",
    },
    supplementalGroups: fsGroup === undefined ? supplementalGroups : [fsGroup, ...supplementalGroups],
    supplementalGroupsPolicy,
  };
}

export function sandboxSecurity(pod: Pod): SandboxSecurity {
  const { runAsUser, runAsGroup, seLinuxOptions } = pod.spec.securityContext ?? {};
  return {
    ...common(pod),
    runAsUser,
    // Runtimes refuse a group without a user.
    runAsGroup: runAsUser === undefined ? undefined : runAsGroup,
    seLinux: seLinuxOptions,
    privileged: allContainers(pod).some((container) => container.securityContext?.privileged),
    seccomp: { type: "RuntimeDefault" },
  };
}

export function userOf(pod: Pod, container: Container): number | undefined {
  return container.securityContext?.runAsUser ?? pod.spec.securityContext?.runAsUser;
}

function checkNonRoot(user: number | undefined, image: cri.Image): void {
  if (user === 0) throw new Error("container's runAsUser breaks non-root policy");
  if (user !== undefined || image.uid) return;
  if (!image.username) throw new Error("container has runAsNonRoot and image will run as root");
  throw new Error(
    `container has runAsNonRoot and image has non-numeric user (${image.username}), cannot verify user is non-root`,
  );
}

/** What the device adds to a container's security context. */
export interface NodeSecurity extends Pick<Settings, "seccompDefault"> {
  seccompFolder: string;
  /** Masked like the paths that every kernel has. */
  thermalThrottles: string[];
}

function seccompOf(profile: Profile | undefined, { seccompDefault, seccompFolder }: NodeSecurity): cri.Profile {
  if (!profile) return { type: seccompDefault ? "RuntimeDefault" : "Unconfined" };
  if (profile.type !== "Localhost") return { type: profile.type };
  return { type: "Localhost", localhostRef: join(seccompFolder, join("/", profile.localhostProfile ?? "")) };
}

/** The field, or else the annotation that came before it. */
export function appArmorOf({ metadata, spec }: Pod, container: Container): Profile | undefined {
  const annotated = metadata.annotations[appArmorAnnotation(container)] ?? "";
  const type = annotated === "runtime/default" ? "RuntimeDefault" : annotated === "unconfined" && "Unconfined";
  const localhostProfile = /^localhost\/(.+)/.exec(annotated)?.[1];
  const older: Profile | undefined = localhostProfile
    ? { type: "Localhost", localhostProfile }
    : type
      ? { type }
      : undefined;
  return container.securityContext?.appArmorProfile ?? older ?? spec.securityContext?.appArmorProfile;
}

export function appArmorAnnotation({ name }: Container): string {
  return `container.apparmor.security.beta.kubernetes.io/${name}`;
}

function appArmorName({ type, localhostProfile }: Profile): string {
  return { RuntimeDefault: "runtime/default", Unconfined: "unconfined", Localhost: `localhost/${localhostProfile}` }[
    type
  ];
}

/** Throws if the container may not run. `targetId` is the container whose processes an ephemeral one is to see. */
export function containerSecurity(
  pod: Pod,
  container: Container,
  image: cri.Image,
  node: NodeSecurity,
  targetId: string | undefined,
): cri.ContainerSecurity {
  const own = container.securityContext;
  const inherited = pod.spec.securityContext;
  const user = userOf(pod, container);
  if (own?.runAsNonRoot ?? inherited?.runAsNonRoot) checkNonRoot(user, image);
  const appArmor = appArmorOf(pod, container);
  const shared = common(pod);
  return {
    ...shared,
    namespaces: targetId ? { ...shared.namespaces, pid: "target", targetId } : shared.namespaces,
    runAsUser: user ?? image.uid ?? (image.username ? undefined : 0),
    runAsUsername: user === undefined ? image.username : undefined,
    runAsGroup: own?.runAsGroup ?? inherited?.runAsGroup,
    capabilities: own?.capabilities,
    privileged: own?.privileged,
    readOnlyRootfs: own?.readOnlyRootFilesystem,
    noNewPrivileges: own?.allowPrivilegeEscalation === false,
    seLinux: own?.seLinuxOptions ?? inherited?.seLinuxOptions,
    seccomp: seccompOf(own?.seccompProfile ?? inherited?.seccompProfile, node),
    appArmor: appArmor && { type: appArmor.type, localhostRef: appArmor.localhostProfile },
    appArmorName: appArmor && appArmorName(appArmor),
    maskedPaths: [...MASKED_PATHS, ...node.thermalThrottles],
    readOnlyPaths: READ_ONLY_PATHS,
  };
}
