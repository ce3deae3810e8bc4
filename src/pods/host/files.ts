import { watch } from "node:fs";
import * as fs from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Cancel, Clock } from "../../system/clock.ts";
import { orMissing } from "../../system/disk.ts";
import type { FileSystems } from "./file-systems.ts";
import type { DeviceFile, Files, FsCounts } from "./host.ts";
import type { Programs } from "./programs.ts";
import { removeTree } from "./removal.ts";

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

async function findDeviceFiles(globs: string[]): Promise<DeviceFile[]> {
  const found: DeviceFile[] = [];
  for await (const path of fs.glob(globs)) {
    // It may be a link that leads nowhere, or have been unplugged this instant.
    const [target, stats] = await Promise.all([fs.realpath(path), fs.stat(path)]).catch(() => []);
    if (target && (stats?.isCharacterDevice() || stats?.isBlockDevice())) found.push({ path, target });
  }
  return found;
}

/** A million files on an SD card take many minutes, and a pod that cannot be measured is never evicted. */
const DU_TIMEOUT_MS = 3_600_000;

export function realFiles(programs: Programs, clock: Clock, stopping: AbortSignal): Files {
  let fileSystems: Promise<FileSystems> | undefined;
  return {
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
      const stdout = await programs.output(["du", "-sxk", ...paths], signal, DU_TIMEOUT_MS);
      return stdout.split("\n").reduce((sum, line) => sum + 1024 * (Number.parseInt(line, 10) || 0), 0);
    },
    async usedInodes(paths: string[], signal: AbortSignal): Promise<number> {
      let count = 0;
      for (const path of paths) count += await countInodes(path, signal);
      return count;
    },
    list: async (folder) => (await orMissing(fs.readdir(folder))) ?? [],
    rename: fs.rename,
    remove: (path) => removeTree(programs.tool, path),
    watch: watchPath,
    findDeviceFiles,
    async fsCounts(path: string): Promise<FsCounts | undefined> {
      fileSystems ??= import("./file-systems.ts").then((it) => new it.FileSystems(clock, programs.wait, stopping));
      return (await fileSystems).counts(path);
    },
  };
}
