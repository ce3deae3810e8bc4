/** The mounts that this process sees. */
import * as fs from "node:fs/promises";

const MAX_READS = 10;

export interface MountEntry {
  id: string;
  /** The id of the mount that it lies on. */
  parentId: string;
  /** What of its file system it shows: "/", or the source of a bind mount. */
  root: string;
  point: string;
  /** What is mounted or unmounted on it happens on its peers too. */
  shared: boolean;
}

/**
 * Before Linux 5.8, a read skips lines if anything is unmounted meanwhile. So it is read until two reads agree, and on a
 * device that is too busy for that, a line counts if any read had it.
 */
async function mountLines(): Promise<string[]> {
  const reads: string[] = [];
  while (reads.length < MAX_READS) {
    const table = await fs.readFile("/proc/self/mountinfo", "utf8");
    if (table === reads.at(-1)) return table.split("\n");
    reads.push(table);
  }
  return [...new Set(reads.flatMap((table) => table.split("\n")))];
}

/** The mount table and fstab write a space in a path as \040. */
export function unescapePath(field: string): string {
  return field.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8)));
}

export async function mountTable(): Promise<MountEntry[]> {
  return (await mountLines()).filter(Boolean).map((line) => {
    const [id = "", parentId = "", , root = "", point = "", , ...rest] = line.split(" ");
    const shared = rest.slice(0, rest.indexOf("-")).some((field) => field.startsWith("shared:"));
    return { id, parentId, root: unescapePath(root), point: unescapePath(point), shared };
  });
}

/** Whether `path` is `folder`, or lies in it. */
export function isUnder(folder: string, path: string): boolean {
  return folder === "/" || path === folder || path.startsWith(`${folder}/`);
}

/** The mounts at a path and below it. The path must have no link in it. */
export async function mountsUnder(path: string): Promise<MountEntry[]> {
  return (await mountTable()).filter(({ point }) => isUnder(path, point));
}
