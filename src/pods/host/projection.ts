/**
 * Writes the files of a ConfigMap, Secret or downward API volume so that a reader sees all the old ones or all the new.
 * The layout is the kubelet's, which programs that watch for changes depend on: `name -> ..data/name`, and
 * `..data -> ..<date>`. Containers get these volumes read-only, so nothing in them is of a pod's making.
 */

import * as fs from "node:fs/promises";
import { dirname, join, normalize } from "node:path";
import { orMissing } from "../../system/disk.ts";
import { noteGarbage } from "../../system/garbage.ts";
import { isUnder, mountTable } from "../../system/mount-table.ts";
import { checkRelative, type ProjectedFile } from "./host.ts";

const CURRENT = "..data";
const NEXT = "..data_tmp";
const SETGID = 0o2000;

type Whole = ProjectedFile & { data: string };

export async function isProjected(volume: string): Promise<boolean> {
  return (await orMissing(fs.stat(join(volume, CURRENT)))) !== undefined;
}

export async function makeMountPoint(volume: string, path: string, source: string): Promise<void> {
  checkRelative(path);
  if (path.startsWith("..")) throw new Error(`the path "${path}" must not start with ".."`);
  // The runtime makes a folder of a hostPath that is missing.
  const isFolder = (await orMissing(fs.stat(source)))?.isDirectory() ?? true;
  const steps = path.split("/");
  for (let depth = 1; depth <= steps.length; depth++) {
    const at = join(volume, ...steps.slice(0, depth));
    if (await orMissing(fs.lstat(at))) continue;
    await (isFolder || depth < steps.length ? fs.mkdir(at) : fs.writeFile(at, "", { flag: "wx" }));
    await fs.chmod(at, 0o755);
  }
}

async function filesIn(folder: string): Promise<Set<string>> {
  const entries = await fs.readdir(folder, { recursive: true, withFileTypes: true });
  return new Set(
    entries
      .filter((entry) => entry.isFile())
      .map(({ parentPath, name }) => join(parentPath, name).slice(folder.length + 1)),
  );
}

/** Compares a file at a time, since they may be large. */
async function holds(folder: string, files: Whole[]): Promise<boolean> {
  for (const { path, data, encoding } of files) {
    const held = await orMissing(fs.readFile(join(folder, path)));
    noteGarbage(2 * data.length);
    if (!held?.equals(Buffer.from(data, encoding))) return false;
  }
  return true;
}

async function writeVersion(folder: string, files: Whole[], group: number | undefined): Promise<void> {
  const made = new Set<string>();
  async function makeFolder(path: string): Promise<void> {
    if (made.has(path)) return;
    if (path !== folder) await makeFolder(dirname(path));
    await fs.mkdir(path, { recursive: true });
    if (group !== undefined) await fs.chown(path, -1, group);
    await fs.chmod(path, group === undefined ? 0o755 : 0o755 | SETGID);
    made.add(path);
  }
  await makeFolder(folder);
  for (const { path: relative, data, encoding, mode, owner } of files) {
    const path = join(folder, relative);
    await makeFolder(dirname(path));
    await fs.writeFile(path, data, { encoding: encoding ?? "utf8", flag: "wx", mode: 0o600 });
    if (owner !== undefined || group !== undefined) await fs.chown(path, owner ?? -1, group ?? -1);
    await fs.chmod(path, group === undefined ? mode : mode | 0o440);
  }
  // A pod may start on these files after a power cut, so they must be whole before the link leads to them.
  for (const path of [...files.map((file) => join(folder, file.path)), ...made]) {
    await using file = await fs.open(path);
    await file.sync();
  }
}

/** Removes all of `path` but what `kept` names. */
async function prune(path: string, kept: string[]): Promise<void> {
  if (kept.includes(path)) return;
  if (!kept.some((each) => isUnder(path, each))) return fs.rm(path, { recursive: true });
  for (const name of await fs.readdir(path)) await prune(join(path, name), kept);
}

/** What a subPath is bound to stays. A container cannot be started on a file that is gone, and a folder would be emptied. */
async function removeOld(volume: string, names: string[]): Promise<void> {
  const roots = names.length > 0 ? (await mountTable()).map(({ root }) => root) : [];
  for (const name of names) {
    const bound = name.startsWith("..") ? roots.filter((root) => `${root}/`.includes(`/${name}/`)) : [];
    await prune(
      join(volume, name),
      bound.map((root) => volume + root.slice(root.indexOf(`/${name}`))),
    );
  }
}

export async function project(volume: string, wanted: ProjectedFile[], group: number | undefined): Promise<void> {
  let version = await orMissing(fs.readlink(join(volume, CURRENT)));
  const current = join(volume, CURRENT);
  const held = version === undefined ? undefined : await orMissing(filesIn(join(volume, version)));
  const files = new Map<string, Whole>();
  for (const file of wanted) {
    checkRelative(file.path);
    const path = normalize(file.path);
    if (path === "." || path.startsWith("..")) throw new Error(`the path "${file.path}" must not start with ".."`);
    if (file.data !== undefined) files.set(path, { ...file, path, data: file.data });
    else if (held?.has(path))
      files.set(path, { ...file, path, data: await fs.readFile(join(current, path), "base64"), encoding: "base64" });
  }
  if (
    held?.size !== files.size ||
    !held.isSupersetOf(new Set(files.keys())) ||
    !(await holds(current, [...files.values()]))
  ) {
    const folder = await fs.mkdtemp(join(volume, `..${new Date().toISOString().slice(0, 19).replace(/\D/g, "_")}.`));
    try {
      await writeVersion(folder, [...files.values()], group);
    } catch (error) {
      await fs.rm(folder, { recursive: true, force: true });
      throw error;
    }
    version = folder.slice(volume.length + 1);
    await fs.rm(join(volume, NEXT), { force: true });
    await fs.symlink(version, join(volume, NEXT));
    await fs.rename(join(volume, NEXT), join(volume, CURRENT));
  }
  // Done even when nothing changed, to finish what a crash cut short.
  const unlinked = new Set([...files.keys()].map((path) => path.split("/")[0] ?? path));
  const old: string[] = [];
  for (const entry of await fs.readdir(volume, { withFileTypes: true })) {
    // Removing a mount point would take the mount from the container.
    const isMountPoint = !entry.isSymbolicLink() && !entry.name.startsWith("..") && !unlinked.has(entry.name);
    const isLive = entry.name === CURRENT || entry.name === version;
    const kept = isLive || isMountPoint || (entry.isSymbolicLink() && unlinked.delete(entry.name));
    if (!kept) old.push(entry.name);
  }
  await removeOld(volume, old);
  for (const name of unlinked) await fs.symlink(join(CURRENT, name), join(volume, name));
}
