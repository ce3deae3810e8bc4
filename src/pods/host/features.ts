/** What the device's kernel and programs can do for pods. Reading it changes nothing. */
import * as fs from "node:fs/promises";
import { join } from "node:path";
import { CGROUP_ROOT, isUnified } from "./cgroup-version.ts";

const CONTROLLERS = ["cpu", "memory", "pids"] as const;
const CPUS = "/sys/devices/system/cpu";
const PROGRAMS = ["mount", "umount", "du", "systemctl"] as const;
/** Where boards keep the kernel's command line: Raspberry Pi OS and Ubuntu, older Raspberry Pi OS, Armbian, U-Boot, GRUB. */
const BOOT_FILES = [
  "/boot/firmware/cmdline.txt",
  "/boot/cmdline.txt",
  "/boot/armbianEnv.txt",
  "/boot/extlinux/extlinux.conf",
  "/etc/default/grub",
] as const;

export interface HostFeatures {
  /** Cgroup v2 alone. */
  unified: boolean;
  controllers: (typeof CONTROLLERS)[number][];
  /** The kernel can hold a cgroup to a CPU limit. */
  cfsQuota: boolean;
  /** On cgroup v2, a container's swap can be limited. */
  swapLimit: boolean;
  swapBytes: number;
  appArmor: boolean;
  /** systemd is process 1. */
  systemd: boolean;
  missingPrograms: (typeof PROGRAMS)[number][];
  bootFile: (typeof BOOT_FILES)[number] | undefined;
  /** The folders of CPUs' thermal counters, which let one container watch another. */
  thermalThrottles: string[];
}

async function filter<T>(items: readonly T[], test: (item: T) => Promise<boolean>): Promise<T[]> {
  const passed = await Promise.all(items.map((item) => test(item)));
  return items.filter((_, at) => passed[at]);
}

/** `path` is the value of PATH. Tests give another `root`. */
export async function readHostFeatures(path: string, root = "/"): Promise<HostFeatures> {
  const has = (...parts: string[]): Promise<boolean> => fs.exists(join(root, ...parts));
  const text = (...parts: string[]): Promise<string | undefined> =>
    fs.readFile(join(root, ...parts), "utf8").catch(() => undefined);
  const cgroups = CGROUP_ROOT;
  const unified = await isUnified(join(root, cgroups));
  const offered = unified ? ((await text(cgroups, "cgroup.controllers")) ?? "").split(/\s+/) : undefined;
  const controllers = await filter(CONTROLLERS, async (name) => offered?.includes(name) ?? has(cgroups, name, "tasks"));
  // Version 2's root has no limits of its own. Its statistics show the quota's counters, and its children the swap limit.
  const cfsQuota = offered
    ? ((await text(cgroups, "cpu.stat"))?.includes("nr_periods") ?? true)
    : await has(cgroups, "cpu/cpu.cfs_quota_us");
  const children = offered ? await fs.readdir(join(root, cgroups), { withFileTypes: true }) : [];
  const limited = await filter(children, async (it) => it.isDirectory() && has(cgroups, it.name, "memory.swap.max"));
  const cpus = (await fs.readdir(join(root, CPUS)).catch(() => [])).filter((name) => /^cpu\d+$/.test(name));
  return {
    unified,
    controllers,
    cfsQuota: controllers.includes("cpu") && cfsQuota,
    swapLimit: limited.length > 0,
    swapBytes: 1024 * Number(/^SwapTotal:\s+(\d+)/m.exec((await text("proc/meminfo")) ?? "")?.[1] ?? 0),
    appArmor:
      (await text("sys/module/apparmor/parameters/enabled"))?.[0] === "Y" &&
      (await has("sys/kernel/security/apparmor")) &&
      (await has("sbin/apparmor_parser")),
    systemd: await has("run/systemd/system"),
    missingPrograms: PROGRAMS.filter((name) => !Bun.which(name, { PATH: path })),
    bootFile: (await filter(BOOT_FILES, has))[0],
    thermalThrottles: await filter(
      cpus.map((name) => join(CPUS, name, "thermal_throttle")),
      has,
    ),
  };
}
