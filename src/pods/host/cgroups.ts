/** The cgroups above containers: one for all pods, one for each class of service, and one for each pod. */
import * as fs from "node:fs/promises";
import { basename, join } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { CPU_PERIOD_US } from "../spec/resources.ts";
import { type Cgroup, type CgroupLimits, type Cgroups, cgroupPath } from "./host.ts";
import type { Tool } from "./programs.ts";

function weightOf(shares: number): number {
  return 1 + Math.floor(((shares - 2) * 9999) / (2 ** 18 - 2));
}

/** A runtime that is killed leaves its containers' cgroups behind. One that holds a process stays. */
async function removeEmpty(folder: string): Promise<void> {
  for (const entry of await fs.readdir(folder, { withFileTypes: true }).catch(() => []))
    if (entry.isDirectory()) await removeEmpty(join(folder, entry.name));
  await fs.rmdir(folder).catch(() => {});
}

export class RealCgroups implements Cgroups {
  constructor(
    private readonly tool: Tool,
    private readonly root = "/sys/fs/cgroup",
  ) {}

  isUnified(): Promise<boolean> {
    return fs.exists(join(this.root, "cgroup.controllers"));
  }

  async limit(cgroup: Cgroup, { cpuShares, cpuQuotaUs, memoryBytes, pids }: CgroupLimits): Promise<void> {
    const unified = await this.isUnified();
    if (cgroup.driver === "systemd") {
      // systemd would undo a write to the files of a slice.
      await this.tool([
        ...["systemctl", "set-property", "--runtime", "--", basename(cgroupPath(cgroup))],
        unified ? `CPUWeight=${weightOf(cpuShares)}` : `CPUShares=${cpuShares}`,
        `CPUQuota=${cpuQuotaUs ? `${(100 * cpuQuotaUs) / CPU_PERIOD_US}%` : ""}`,
        `${unified ? "MemoryMax" : "MemoryLimit"}=${memoryBytes || "infinity"}`,
        `TasksMax=${pids || "infinity"}`,
      ]);
      return;
    }
    const files = unified
      ? { "cpu.weight": weightOf(cpuShares), "cpu.max": cpuQuotaUs || "max", "memory.max": memoryBytes || "max" }
      : { "cpu.shares": cpuShares, "cpu.cfs_quota_us": cpuQuotaUs || -1, "memory.limit_in_bytes": memoryBytes || -1 };
    // A kernel may lack one controller, and the others are still worth setting.
    const writes = Object.entries({ ...files, ...(pids ? { "pids.max": pids } : {}) }).map(async ([name, value]) =>
      fs.writeFile(await this.#file(cgroup, name), String(value), {
        flag: fs.constants.O_WRONLY | fs.constants.O_TRUNC,
      }),
    );
    for (const result of await Promise.allSettled(writes)) if (result.status === "rejected") throw result.reason;
  }

  workingSetBytes(cgroup: Cgroup): Promise<number | undefined> {
    return this.#memoryWithout(cgroup, ["inactive_file"]);
  }

  unreclaimableBytes(cgroup: Cgroup): Promise<number | undefined> {
    return this.#memoryWithout(cgroup, ["inactive_file", "active_file"]);
  }

  /** Its memory in bytes, less those fields of memory.stat. */
  async #memoryWithout(cgroup: Cgroup, fields: string[]): Promise<number | undefined> {
    const read = async (name: string): Promise<string | undefined> =>
      orMissing(fs.readFile(await this.#file(cgroup, name), "utf8"));
    const unified = await this.isUnified();
    const used = await read(unified ? "memory.current" : "memory.usage_in_bytes");
    if (used === undefined) return undefined;
    const stat = (await read("memory.stat")) ?? "";
    const bytesOf = (field: string): number =>
      Number(new RegExp(`^${unified ? "" : "total_"}${field} (\\d+)`, "m").exec(stat)?.[1] ?? 0);
    return Math.max(
      0,
      fields.reduce((left, field) => left - bytesOf(field), Number(used)),
    );
  }

  async countProcesses(cgroup: Cgroup): Promise<number> {
    return Number((await orMissing(fs.readFile(await this.#file(cgroup, "pids.current"), "utf8"))) ?? 0);
  }

  /** Each name as `Cgroup.names` has it. On version 1, a cgroup may be left in only some of the hierarchies. */
  async list(cgroup: Cgroup): Promise<string[]> {
    const names = new Set<string>();
    for (const hierarchy of await this.#hierarchies()) {
      const entries = await fs
        .readdir(join(this.root, hierarchy, cgroupPath(cgroup)), { withFileTypes: true })
        .catch(() => []);
      for (const { name } of entries.filter((entry) => entry.isDirectory()))
        names.add(cgroup.driver === "systemd" ? name.replace(/^.*-|\.slice$/g, "").replaceAll("_", "-") : name);
    }
    return [...names];
  }

  async remove(cgroup: Cgroup): Promise<void> {
    const path = cgroupPath(cgroup);
    const hierarchies = await this.#hierarchies();
    if (cgroup.driver === "systemd") {
      await this.tool(["systemctl", "stop", "--", basename(path)]).catch(() => {});
      await fs.rm(`/run/systemd/system.control/${basename(path)}.d`, { recursive: true, force: true });
    }
    await Promise.all(hierarchies.map((name) => removeEmpty(join(this.root, name, path))));
  }

  async #hierarchies(): Promise<string[]> {
    return (await this.isUnified()) ? [""] : fs.readdir(this.root);
  }

  async #file(cgroup: Cgroup, name: string): Promise<string> {
    const hierarchy = (await this.isUnified()) ? "" : name.slice(0, name.indexOf("."));
    return join(this.root, hierarchy, cgroupPath(cgroup), name);
  }
}
