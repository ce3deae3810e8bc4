/** The cgroups above containers: one for all pods, one for each class of service, and one for each pod. */
import * as fs from "node:fs/promises";
import { basename, join } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { codeOf } from "../../system/errors.ts";
import { CPU_PERIOD_US } from "../spec/resources.ts";
import { CGROUP_ROOT, isUnified } from "./cgroup-version.ts";
import { type Cgroup, type CgroupLimits, type Cgroups, cgroupPath } from "./host.ts";
import type { Tool } from "./programs.ts";

function weightOf(shares: number): number {
  return 1 + Math.floor(((shares - 2) * 9999) / (2 ** 18 - 2));
}

async function childrenOf(folder: string): Promise<string[]> {
  const entries = await fs.readdir(folder, { withFileTypes: true }).catch(() => []);
  return entries.filter((entry) => entry.isDirectory()).map(({ name }) => join(folder, name));
}

/** A runtime that is killed leaves its containers' cgroups behind. One that holds a process stays. */
async function removeEmpty(folder: string): Promise<void> {
  for (const child of await childrenOf(folder)) await removeEmpty(child);
  await fs.rmdir(folder).catch(() => {});
}

async function collectPids(folder: string, pids: Set<string>): Promise<void> {
  const listed = await fs.readFile(join(folder, "cgroup.procs"), "utf8").catch(() => "");
  for (const pid of listed.match(/\d+/g) ?? []) pids.add(pid);
  for (const child of await childrenOf(folder)) await collectPids(child, pids);
}

export class RealCgroups implements Cgroups {
  constructor(
    private readonly tool: Tool,
    private readonly root = CGROUP_ROOT,
  ) {}

  async limit(cgroup: Cgroup, { cpuShares, cpuQuotaUs, memoryBytes, pids }: CgroupLimits): Promise<void> {
    const unified = await isUnified(this.root);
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
    const unified = await isUnified(this.root);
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
    const counted = await orMissing(fs.readFile(await this.#file(cgroup, "pids.current"), "utf8"));
    if (counted !== undefined) return Number(counted);
    // A kernel without that controller must not make a cgroup in use look empty.
    return (await this.#pidsIn(cgroup)).size;
  }

  async killProcesses(cgroup: Cgroup): Promise<void> {
    // A process of another PID namespace is listed as 0.
    for (const pid of [...(await this.#pidsIn(cgroup))].map(Number).filter((each) => each > 0)) {
      try {
        process.kill(pid, "SIGKILL");
      } catch (error) {
        if (codeOf(error) !== "ESRCH") throw error;
      }
    }
  }

  /** Each name as `Cgroup.names` has it. On version 1, a cgroup may be left in only some of the hierarchies. */
  async list(cgroup: Cgroup): Promise<string[]> {
    const names = new Set<string>();
    for (const hierarchy of await this.#hierarchies()) {
      const children = await childrenOf(join(this.root, hierarchy, cgroupPath(cgroup)));
      for (const name of children.map((child) => basename(child)))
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
    const folders = hierarchies.map((name) => join(this.root, name, path));
    await Promise.all(folders.map(removeEmpty));
    for (const folder of folders)
      if (await fs.exists(folder)) throw new Error(`the cgroup ${folder} is still in use, or cannot be removed`);
  }

  async #pidsIn(cgroup: Cgroup): Promise<Set<string>> {
    const pids = new Set<string>();
    for (const name of await this.#hierarchies()) await collectPids(join(this.root, name, cgroupPath(cgroup)), pids);
    return pids;
  }

  async #hierarchies(): Promise<string[]> {
    return (await isUnified(this.root)) ? [""] : fs.readdir(this.root);
  }

  async #file(cgroup: Cgroup, name: string): Promise<string> {
    const hierarchy = (await isUnified(this.root)) ? "" : name.slice(0, name.indexOf("."));
    return join(this.root, hierarchy, cgroupPath(cgroup), name);
  }
}
