import { watch } from "node:fs";
import * as fs from "node:fs/promises";
import { dirname, join } from "node:path";
import { GrpcChannel } from "../../grpc/client.ts";
import { Slots, withDeadline } from "../../system/async.ts";
import type { Cancel } from "../../system/clock.ts";
import { orMissing } from "../../system/disk.ts";
import type { Command, Outcome } from "../../system/subprocess.ts";
import type { System } from "../../system/system.ts";
import { Cgroups } from "./cgroups.ts";
import { findDeviceFiles, servePlugins } from "./devices.ts";
import { readHostFeatures } from "./features.ts";
import type { FileSystems } from "./file-systems.ts";
import type { FsCounts, Host } from "./host.ts";
import { bindSubPath, checkHostPath, makeVolume, mountPointOf, removeTree, type Tool } from "./mounts.ts";
import { isProjected, makeMountPoint, project } from "./projection.ts";
import { share } from "./propagation.ts";

const TOOL_TIMEOUT_MS = 60_000;

async function readTail(path: string, maxBytes: number): Promise<string> {
  const file = await orMissing(fs.open(path, "r"));
  if (!file) return "";
  try {
    const { size } = await file.stat();
    const buffer = Buffer.alloc(Math.min(size, maxBytes));
    const { bytesRead } = await file.read(buffer, 0, buffer.length, size - buffer.length);
    return buffer.toString("utf8", 0, bytesRead);
  } finally {
    await file.close();
  }
}

/** BusyBox's du cannot count them. As du does, this follows no link and enters no other file system. */
async function countInodes(top: string, signal: AbortSignal): Promise<number> {
  const device = (await orMissing(fs.lstat(top)))?.dev;
  let count = device === undefined ? 0 : 1;
  for (let folders = [top], folder = folders.pop(); folder; folder = folders.pop()) {
    signal.throwIfAborted();
    try {
      const found = await fs.lstat(folder);
      if (!found.isDirectory() || found.dev !== device) continue;
      for await (const entry of await fs.opendir(folder)) {
        count++;
        if (entry.isDirectory()) folders.push(join(folder, entry.name));
      }
    } catch {
      // The pod has removed it meanwhile, or has made its path too long to name.
    }
  }
  return count;
}

function watchPath(path: string, action: () => void): Cancel {
  try {
    const watcher = watch(path, action).on("error", () => watcher.close());
    return (): void => watcher.close();
  } catch {
    // It does not exist yet, or the kernel has no watches to spare. The caller polls.
    return (): void => {};
  }
}

async function makeFolder(path: string): Promise<void> {
  await fs.mkdir(path, { recursive: true, mode: 0o755 });
}

export function toolPath(env: System["env"]): string {
  return env.PATH ?? "/usr/sbin:/usr/bin:/sbin:/bin";
}

export function realHost({ clock, run, env }: Pick<System, "clock" | "run" | "env">, stopping: AbortSignal): Host {
  // The agent's own environment would hand the program systemd's notification socket.
  const commandOf = (argv: string[]): Command => ({ argv, env: { PATH: toolPath(env) }, maxOutputBytes: 64 << 10 });
  function attempt(argv: string[], parent: AbortSignal, onStderr?: (text: string) => void): Promise<Outcome> {
    const late = (): Error => new Error(`${argv[0]} did not finish in a minute`);
    return withDeadline(clock, TOOL_TIMEOUT_MS, parent, late, (signal) => run(commandOf(argv), signal, onStderr));
  }
  const tool: Tool = async (argv) => {
    let complaint = "";
    const { exit, stdout } = await attempt(argv, stopping, (text) => {
      complaint = (complaint + text).slice(0, 1000);
    });
    if (exit !== 0) throw new Error(`${argv[0]} failed: ${complaint.trim() || `exit ${exit}`}`);
    return stdout;
  };
  const cgroups = new Cgroups(tool);
  const projecting = new Slots(1);
  let fileSystems: Promise<FileSystems> | undefined;
  return {
    makeVolume: (path, options) => makeVolume(tool, path, options),
    // One at a time, so that memory does not grow with the number of pods that share a large object.
    async project(...args): Promise<void> {
      const endTurn = await projecting.take(stopping);
      await project(...args).finally(endTurn);
    },
    isProjected,
    makeMountPoint,
    checkHostPath,
    mountPointOf,
    async fsCounts(path: string): Promise<FsCounts | undefined> {
      const output = async (argv: string[]): Promise<string> => (await run(commandOf(argv), stopping)).stdout;
      fileSystems ??= import("./file-systems.ts").then((it) => new it.FileSystems(clock, output, stopping));
      return (await fileSystems).counts(path);
    },
    giveToGroup: async (...args) => (await import("./ownership.ts")).giveToGroup(...args),
    bindSubPath: (...args) => bindSubPath(tool, ...args),
    adoptVolumes: async (...args) => (await import("./kubelet-volumes.ts")).adoptVolumes(tool, ...args),
    unmountLeftovers: async (...args) => (await import("./kubelet-leftovers.ts")).unmountLeftovers(tool, ...args),
    makeFolder,
    async writeFile(path: string, data: string | Uint8Array, mode: number): Promise<void> {
      await fs.mkdir(dirname(path), { recursive: true, mode: 0o750 });
      await fs.writeFile(path, data);
      await fs.chmod(path, mode);
    },
    async link(target: string, path: string): Promise<void> {
      await makeFolder(dirname(path));
      await fs.symlink(target, path);
    },
    readTail,
    async sizeOf(path: string): Promise<number | undefined> {
      const stats = await orMissing(fs.stat(path));
      return stats?.isDirectory() ? undefined : stats?.size;
    },
    // du fails when a file vanishes under it, and still prints the sum.
    async usedBytes(paths: string[], signal: AbortSignal): Promise<number> {
      const { stdout } = await attempt(["du", "-sxk", ...paths], signal);
      return stdout.split("\n").reduce((sum, line) => sum + 1024 * (Number.parseInt(line, 10) || 0), 0);
    },
    async usedInodes(paths: string[], signal: AbortSignal): Promise<number> {
      let count = 0;
      for (const path of paths) count += await countInodes(path, signal);
      return count;
    },
    list: async (folder) => (await orMissing(fs.readdir(folder))) ?? [],
    rename: fs.rename,
    remove: (path) => removeTree(tool, path),
    watch: watchPath,
    findDeviceFiles,
    servePlugins,
    dialPlugin: (path, limits) => new GrpcChannel({ path }, clock, limits),
    features: () => readHostFeatures(toolPath(env)),
    share: (folder) => share(tool, folder),
    async hintIptables(): Promise<void> {
      for (const program of ["iptables", "ip6tables"].filter((name) => Bun.which(name, { PATH: toolPath(env) }))) {
        const chain = (action: string): Promise<string> =>
          tool([program, "-w", "5", "-t", "mangle", action, "KUBE-IPTABLES-HINT"]);
        await chain("-S").catch(() => chain("-N"));
      }
    },
    workingSetBytes: (cgroup) => cgroups.memoryWithout(cgroup, ["inactive_file"]),
    unreclaimableBytes: (cgroup) => cgroups.memoryWithout(cgroup, ["inactive_file", "active_file"]),
    limitCgroup: (cgroup, limits) => cgroups.limit(cgroup, limits),
    listCgroups: (cgroup) => cgroups.list(cgroup),
    countProcesses: (cgroup) => cgroups.countProcesses(cgroup),
    removeCgroup: (cgroup) => cgroups.remove(cgroup),
  };
}
