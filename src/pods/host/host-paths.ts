/** The device's own paths, which hostPath volumes and claims lead to. */
import * as fs from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { unescape as unescapeUrl } from "node:querystring";
import { orMissing } from "../../system/disk.ts";
import { isUnder, mountTable, unescapePath } from "../../system/mount-table.ts";

/** The path with its links followed as far as it exists. */
export async function resolveExisting(path: string): Promise<string> {
  return (await orMissing(fs.realpath(path))) ?? join(await resolveExisting(dirname(path)), basename(path));
}

export async function mountPointOf(path: string): Promise<string> {
  const real = await resolveExisting(path);
  const holders = (await mountTable()).map(({ point }) => point).filter((point) => isUnder(point, real));
  return holders.reduce((deepest, point) => (point.length > deepest.length ? point : deepest), "/");
}

/** systemd names a mount unit after its mount point, and enables it by a link in a target's folder. */
async function enabledMountUnits(units: string): Promise<string[]> {
  const list = async (folder: string): Promise<string[]> => (await orMissing(fs.readdir(folder))) ?? [];
  const targets = (await list(units)).filter((name) => /\.target\.(wants|requires)$/.test(name));
  const names = (await Promise.all(targets.map((target) => list(join(units, target))))).flat();
  return names.flatMap((name) => {
    const escaped = /^(.+)\.mount$/.exec(name)?.[1];
    return escaped ? [unescapeUrl(`/${escaped.replaceAll("-", "/").replaceAll("\\x", "%")}`)] : [];
  });
}

/** Only the entries above the path are looked at, since any other may be a NAS that hangs. */
export async function missingMount(path: string, etc = "/etc"): Promise<string | undefined> {
  const text = (await orMissing(fs.readFile(join(etc, "fstab"), "utf8"))) ?? "";
  const names = [resolve(path), await resolveExisting(path)];
  const listed = [...text.matchAll(/^[ \t]*[^#\s]\S*[ \t]+(\/\S*)/gm)].map(([, field = ""]) => unescapePath(field));
  for (const entry of [...listed, ...(await enabledMountUnits(join(etc, "systemd/system")))]) {
    const point = resolve(entry);
    if (point === "/" || !names.some((name) => isUnder(point, name))) continue;
    if ((await mountPointOf(point)) !== (await resolveExisting(point))) return point;
  }
  return undefined;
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
