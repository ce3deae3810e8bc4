/** Volumes and their mounts. They are made in the runtime's mount namespace, and outlive the agent. */
import * as fs from "node:fs/promises";
import { basename, dirname, join, relative } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { codeOf } from "../../system/errors.ts";
import { checkRelative, type VolumeOptions } from "./host.ts";
import { resolveExisting } from "./host-paths.ts";
import type { Tool } from "./programs.ts";
import { removeTree } from "./removal.ts";

/** The same on x64 and arm64. It opens a thing without reading it, so a pipe or a device cannot block the open. */
export const O_PATH = 0o10000000;
const { O_DIRECTORY, O_NOFOLLOW, O_RDONLY } = fs.constants;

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

export async function readInVolume(volume: string, path: string, maxBytes: number): Promise<string> {
  checkRelative(path);
  const root = await fs.realpath(volume);
  // A running container may swap links meanwhile, so what is checked and read is the descriptor.
  await using found = await fs.open(join(root, path), O_PATH);
  const held = `/proc/self/fd/${found.fd}`;
  if (!(await fs.readlink(held)).startsWith(`${root}/`)) throw new Error("it leads outside its volume");
  const stats = await found.stat();
  if (!stats.isFile()) throw new Error("it is not a plain file");
  if (stats.size > maxBytes) throw new Error(`it is larger than ${maxBytes} bytes`);
  return await Bun.file(held).slice(0, maxBytes).text();
}
