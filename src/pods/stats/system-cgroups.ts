/** The cgroups of the agent and of the runtime, which the summary lists as system containers. */
import * as fs from "node:fs/promises";
import { type CgroupStats, TICKS_PER_SECOND, textOf } from "./cgroup-stats.ts";

const RUNTIME_PROGRAM = /^(containerd|crio|cri-dockerd)\n/;

export interface SystemCgroup {
  name: "kubelet" | "runtime";
  path: string;
  /** When its program started, as time since the boot. */
  startedAtUptimeMs: number;
}

export class SystemCgroups {
  #runtimePid: string | undefined;

  async find(cgroups: CgroupStats): Promise<SystemCgroup[]> {
    const found: SystemCgroup[] = [];
    for (const [name, pid] of [
      ["kubelet", "self"],
      ["runtime", await this.#findRuntime()],
    ] as const) {
      const path = pid && cgroups.pathIn(await textOf(`/proc/${pid}/cgroup`));
      if (!path) continue;
      // The 22nd field, counted from past the program's name, which may hold spaces.
      const ticks = Number((await textOf(`/proc/${pid}/stat`)).replace(/^.*\) /s, "").split(" ")[19] ?? 0);
      found.push({ name, path, startedAtUptimeMs: (1000 * ticks) / TICKS_PER_SECOND });
    }
    return found;
  }

  /** The processes are searched only when the runtime has restarted. One in a pod, as in a build agent, is not it. */
  async #findRuntime(): Promise<string | undefined> {
    const isRuntime = async (pid: string): Promise<boolean> =>
      RUNTIME_PROGRAM.test(await textOf(`/proc/${pid}/comm`)) &&
      !(await textOf(`/proc/${pid}/cgroup`)).includes("kubepods");
    if (this.#runtimePid && (await isRuntime(this.#runtimePid))) return this.#runtimePid;
    this.#runtimePid = undefined;
    for (const pid of (await fs.readdir("/proc")).filter((name) => /^\d+$/.test(name)))
      if (!this.#runtimePid && (await isRuntime(pid))) this.#runtimePid = pid;
    return this.#runtimePid;
  }
}
