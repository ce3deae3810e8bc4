/** What a device lacks for pods, and how to mend it. The agent and `--once` both report these. */
import { type Problem, problem } from "../../problems/problem.ts";
import type { HostFeatures } from "./features.ts";
import type { CgroupDriver } from "./host.ts";

const MEMORY_ON = "cgroup_enable=memory";

function memoryRemedy({ bootFile }: HostFeatures): string {
  if (bootFile?.endsWith("cmdline.txt")) return `Run: sudo sed -i '1 s/$/ ${MEMORY_ON}/' ${bootFile} && sudo reboot`;
  const where = bootFile ? ` in ${bootFile}` : "";
  const update = bootFile === "/etc/default/grub" ? " run update-grub," : "";
  return `Add ${MEMORY_ON} to the kernel's command line${where}, take out any cgroup_disable=memory,${update} and reboot. The kernel needs CONFIG_MEMCG.`;
}

export function cgroupProblems(features: HostFeatures): Problem[] {
  const { unified, controllers, cfsQuota } = features;
  if (!unified && controllers.length === 0) {
    const remedy = "Run this, and have the device run it at each boot: mount -t cgroup2 none /sys/fs/cgroup";
    return [problem("cgroup-missing", "no cgroups are mounted at /sys/fs/cgroup, so no container can start", remedy)];
  }
  const found: Problem[] = [];
  if (!controllers.includes("memory")) {
    const effect = "a container with a memory limit cannot start, and no pod is evicted when memory runs short";
    found.push(problem("cgroup-missing", `the kernel's memory cgroup is off, so ${effect}`, memoryRemedy(features)));
  }
  const unenforced = (what: string, option: string): number =>
    found.push(problem("limits-not-enforced", `the kernel cannot enforce ${what}`, `Boot a kernel with ${option}=y.`));
  if (!controllers.includes("cpu")) unenforced("CPU requests or limits: it has no cpu cgroup", "CONFIG_CGROUP_SCHED");
  else if (!cfsQuota) unenforced("CPU limits: it has no CFS bandwidth control", "CONFIG_CFS_BANDWIDTH");
  if (!controllers.includes("pids")) unenforced("limits on processes: it has no pids cgroup", "CONFIG_CGROUP_PIDS");
  return found;
}

export function programProblems({ missingPrograms }: HostFeatures): Problem[] {
  const missing = missingPrograms.filter((name) => name !== "systemctl");
  if (missing.length === 0) return [];
  return [problem("host-program-missing", `pods' volumes need ${missing.join(" and ")}, which PATH does not have`)];
}

/** `used` is the driver in force, and `set` the one that the settings name, if they do. */
export function driverProblems(features: HostFeatures, used: CgroupDriver, set: CgroupDriver | undefined): Problem[] {
  if (used === "systemd" && (!features.systemd || features.missingPrograms.includes("systemctl"))) {
    const lack = features.systemd ? "PATH does not have systemctl" : "systemd is not running";
    const remedy = features.systemd
      ? "Add the folder of systemctl to the agent's PATH."
      : "Use cgroupfs: set SystemdCgroup = false in /etc/containerd/config.toml, and cgroupDriver: cgroupfs for limpet.";
    return [problem("host-program-missing", `the cgroup driver is systemd, but ${lack}`, remedy)];
  }
  if (!set || set === used) return [];
  const message = `cgroupDriver is ${set}, but the runtime uses ${used}, so limpet uses ${used} too`;
  return [problem("cgroup-driver-mismatch", message, `Set cgroupDriver: ${used}, or change the runtime's driver.`)];
}
