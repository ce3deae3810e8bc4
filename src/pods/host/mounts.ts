/** Volumes and their mounts. They are made in the runtime's mount namespace, and outlive the agent. */
import * as fs from "node:fs/promises";
import { basename, dirname, join, relative } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { codeOf } from "../../system/errors.ts";
import { checkRelative, type VolumeOptions } from "./host.ts";
import type { Tool } from "./programs.ts";

/** The same on x64 and arm64. It opens a thing without reading it, so a pipe or a device cannot block the open. */
export const O_PATH = 0o10000000;
const { O_DIRECTORY, O_NOFOLLOW, O_RDONLY } = fs.constants;
const MAX_TABLE_READS = 10;

export async function makeVolume(tool: Tool, path: string, { memoryBytes, group }: VolumeOptions): Promise<void> {
  const mode = group === undefined ? 0o777 : 0o2777;
  const existing = await orMissing(fs.stat(path));
  if (memoryBytes === undefined) {
    if (existing) return;
    // Made aside, so that a crash cannot leave a volume that its pod may not write to.
    const draft = join(dirname(path), `.${basename(path)}`);
    await fs.mkdir(draft, { recursive: true, mode: 0o750 });
    if (group !== undefined) await fs.chown(draft, -1, group);
    await fs.chmod(draft, mode);
    return fs.rename(draft, path);
  }
  if (existing && existing.dev !== (await fs.stat(dirname(path))).dev) return;
  await fs.mkdir(path, { recursive: true, mode: 0o750 });
  const options = `size=${memoryBytes},mode=${(mode | 0o1000).toString(8)},gid=${group ?? 0}`;
  const mount = (given: string): Promise<string> => tool(["mount", "-t", "tmpfs", "-o", given, "tmpfs", path]);
  // Swap is a disk too. Kernels before 6.4 refuse the option.
  await mount(`${options},noswap`).catch(() => mount(options));
}

/**
 * Before Linux 5.8, a read skips lines if anything is unmounted meanwhile. So it is read until two reads agree, and on a
 * device that is too busy for that, a line counts if any read had it.
 */
async function mountLines(): Promise<string[]> {
  const reads: string[] = [];
  while (reads.length < MAX_TABLE_READS) {
    const table = await fs.readFile("/proc/self/mountinfo", "utf8");
    if (table === reads.at(-1)) return table.split("\n");
    reads.push(table);
  }
  return [...new Set(reads.flatMap((table) => table.split("\n")))];
}

/** In the order that they were mounted. */
export async function mountTable(): Promise<{ point: string; shared: boolean }[]> {
  return (await mountLines())
    .filter(Boolean)
    .map((line) => line.split(" "))
    .map(([, , , , point = "", , ...rest]) => ({
      point: point.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8))),
      shared: rest.slice(0, rest.indexOf("-")).some((field) => field.startsWith("shared:")),
    }));
}

/** Whether `path` is `folder`, or lies in it. */
export function isUnder(folder: string, path: string): boolean {
  return folder === "/" || path === folder || path.startsWith(`${folder}/`);
}

async function mountsUnder(path: string): Promise<string[]> {
  return (await mountTable()).map(({ point }) => point).filter((point) => isUnder(path, point));
}

export async function removeTree(tool: Tool, given: string): Promise<void> {
  const found = await orMissing(fs.lstat(given));
  if (!found) return;
  // Unlinking a file that is a mount point fails, so the table is needed only then, or for a folder.
  const unlinked = !found.isDirectory() && (await Promise.allSettled([fs.unlink(given)]))[0].status === "fulfilled";
  if (unlinked) return;
  const path = join(await fs.realpath(dirname(given)), basename(given));
  for (const point of (await mountsUnder(path)).reverse()) await tool(["umount", "-l", point]).catch(() => {});
  const [left] = await mountsUnder(path);
  if (left) throw new Error(`cannot unmount ${left}, so ${path} is left in place`);
  await fs.rm(path, { recursive: true, force: true });
}

/** The path with its links followed as far as it exists. */
export async function resolveExisting(path: string): Promise<string> {
  return (await orMissing(fs.realpath(path))) ?? join(await resolveExisting(dirname(path)), basename(path));
}

export async function mountPointOf(path: string): Promise<string> {
  const real = await resolveExisting(path);
  const holders = (await mountTable()).map(({ point }) => point).filter((point) => isUnder(point, real));
  return holders.reduce((deepest, point) => (point.length > deepest.length ? point : deepest), "/");
}

/**
 * Opens a path under `root` a step at a time, following no link and making the folders that are missing. A running
 * container may swap any part for a link meanwhile, which is why each step starts from the last one's descriptor.
 */
async function openBeneath(root: string, steps: string[]): Promise<fs.FileHandle> {
  let handle = await fs.open(root, O_PATH);
  try {
    const mode = (await handle.stat()).mode & 0o7777;
    for (const step of steps) {
      const next = `/proc/self/fd/${handle.fd}/${step}`;
      try {
        await fs.mkdir(next);
        const made = await fs.open(next, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
        await made.chmod(mode).finally(() => made.close());
      } catch (error) {
        if (codeOf(error) !== "EEXIST") throw error;
      }
      const parent = handle;
      handle = await fs.open(next, O_PATH | O_NOFOLLOW);
      await parent.close();
      if ((await handle.stat()).isSymbolicLink()) throw new Error(`"${step}" is a link that leads nowhere safe`);
    }
    return handle;
  } catch (error) {
    await handle.close();
    throw error;
  }
}

export async function bindSubPath(
  tool: Tool,
  volume: string,
  subPath: string,
  target: string,
  twoWay = false,
): Promise<void> {
  checkRelative(subPath);
  const root = await fs.realpath(volume);
  const steps = relative(root, await resolveExisting(join(root, subPath))).split("/");
  if (steps.includes("..")) throw new Error(`the subPath "${subPath}" leads outside its volume`);
  const source = await openBeneath(root, steps.filter(Boolean));
  try {
    await removeTree(tool, target);
    await fs.mkdir(dirname(target), { recursive: true, mode: 0o750 });
    await ((await source.stat()).isDirectory() ? fs.mkdir(target) : fs.writeFile(target, ""));
    await tool(["mount", "--no-canonicalize", "--bind", `/proc/${process.pid}/fd/${source.fd}`, target]);
    // A disk that the device mounts under the source shows here too, and unmounting it here must not spread back.
    // This is a call of its own, since BusyBox's mount ignores the flag beside --bind.
    if (!twoWay) await tool(["mount", "--make-slave", target]);
  } finally {
    await source.close();
  }
}

const HOST_PATH_TYPES = {
  Directory: ["isDirectory", "directory"],
  File: ["isFile", "file"],
  Socket: ["isSocket", "socket file"],
  CharDevice: ["isCharacterDevice", "character device"],
  BlockDevice: ["isBlockDevice", "block device"],
} as const;

export async function checkHostPath(path: string, type: string): Promise<void> {
  if (!path.startsWith("/") || path.split("/").includes("..")) {
    throw new Error(`the hostPath ${path} must be absolute, and must not contain ".."`);
  }
  if (type === "") return;
  const found = await orMissing(fs.stat(path));
  if (!found && type.endsWith("OrCreate")) {
    const isFolder = type === "DirectoryOrCreate";
    const first = await (isFolder ? fs.mkdir(path, { recursive: true }) : fs.writeFile(path, "", { flag: "a" }));
    // The agent's own umask is stricter than what containers expect.
    await fs.chmod(path, isFolder ? 0o755 : 0o644);
    for (let at = dirname(path); first && at.length >= first.length; at = dirname(at)) await fs.chmod(at, 0o755);
    return;
  }
  const rule = Object.entries(HOST_PATH_TYPES).find(([name]) => name === type.replace("OrCreate", ""))?.[1];
  if (!rule || !found?.[rule[0]]())
    throw new Error(`hostPath type check failed: ${path} is not a ${rule?.[1] ?? type}`);
}
