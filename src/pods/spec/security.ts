/** Security contexts, in CRI's terms. */
import { join } from "node:path";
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
  /^(kernel\.shm_rmid_forced|net\.ipv4\.(ip_(local_port_range|local_reserved_ports|unprivileged_port_start)|ping_group_range|tcp_(syncookies|fin_timeout|keepalive_(time|intvl|probes)|[rw]mem)))$/;

export function sysctlsOf({ spec }: Pod): Record<string, string> {
  const sysctls = spec.securityContext?.sysctls ?? [];
  return Object.fromEntries(sysctls.map(({ name, value }) => [name.replaceAll("/", "."), value]));
}

export function forbiddenSysctl(pod: Pod): string | undefined {
  for (const name of Object.keys(sysctlsOf(pod))) {
    if (!SAFE_SYSCTL.test(name)) return `forbidden sysctl: "${name}" not allowlisted`;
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

function seccompOf(profile: Profile | undefined, rootDir: string): cri.Profile {
  if (profile?.type !== "Localhost") return { type: profile?.type ?? "Unconfined" };
  return { type: "Localhost", localhostRef: join(rootDir, "seccomp", join("/", profile.localhostProfile ?? "")) };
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
  rootDir: string,
  targetId: string | undefined,
): cri.ContainerSecurity {
  const own = container.securityContext;
  const inherited = pod.spec.securityContext;
  const user = userOf(pod, container);
  if (own?.runAsNonRoot ?? inherited?.runAsNonRoot) checkNonRoot(user, image);
  const appArmor = own?.appArmorProfile ?? inherited?.appArmorProfile;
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
    seccomp: seccompOf(own?.seccompProfile ?? inherited?.seccompProfile, rootDir),
    appArmor: appArmor && { type: appArmor.type, localhostRef: appArmor.localhostProfile },
    appArmorName: appArmor && appArmorName(appArmor),
    maskedPaths: MASKED_PATHS,
    readOnlyPaths: READ_ONLY_PATHS,
  };
}
