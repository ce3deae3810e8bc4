import * as fs from "node:fs/promises";
import { dirname } from "node:path";
import { codeOf } from "./errors.ts";

/** The steps of storing state, one system call each, so that a test can cut the power between any two. */
export interface Disk {
  /** Fails with `EFBIG` past `maxBytes`. */
  read(path: string, maxBytes: number): Promise<Buffer>;
  /** Creates a file that must not exist yet. Not durable until `sync`. */
  create(path: string, data: string | Uint8Array, mode: number): Promise<void>;
  /** Flushes a file's content, or a folder's entries. */
  sync(path: string): Promise<void>;
  rename(from: string, to: string): Promise<void>;
  /** Succeeds if there is nothing to remove. */
  remove(path: string): Promise<void>;
  symlink(target: string, path: string): Promise<void>;
  readlink(path: string): Promise<string>;
  list(folder: string): Promise<string[]>;
  /** Makes one folder, mode 0700. */
  mkdir(path: string): Promise<void>;
  /** Fails unless this process may write to the path. */
  checkWritable(path: string): Promise<void>;
}

/** One task for the thread pool, where `fs` takes four: the files that are polled make up much of the idle CPU. */
async function read(path: string, maxBytes: number): Promise<Buffer> {
  // The size that stat gives is no guide for /proc, pipes and devices.
  const head = Bun.file(path).slice(0, maxBytes + 1);
  const bytes = Buffer.from(await head.arrayBuffer());
  if (bytes.length <= maxBytes) return bytes;
  throw Object.assign(new Error(`it is larger than the limit of ${maxBytes / 1024} KiB`), { code: "EFBIG" });
}

/** What root writes into an unprivileged agent's folder (`sudo limpet join`) must be that agent's to read and replace. */
async function inheritOwner(path: string): Promise<void> {
  if (process.geteuid?.() !== 0) return;
  const folder = await fs.stat(dirname(path));
  if (folder.uid !== 0) await fs.lchown(path, folder.uid, folder.gid);
}

export function realDisk(): Disk {
  return {
    read,
    async create(path: string, data: string | Uint8Array, mode: number): Promise<void> {
      await fs.writeFile(path, data, { mode, flag: "wx" });
      await inheritOwner(path);
    },
    async sync(path: string): Promise<void> {
      const file = await fs.open(path, "r");
      await file.sync().finally(() => file.close());
    },
    rename: fs.rename,
    remove: (path: string): Promise<void> => orMissing(fs.unlink(path)),
    symlink: (target: string, path: string): Promise<void> => fs.symlink(target, path),
    readlink: (path: string): Promise<string> => fs.readlink(path),
    list: (folder: string): Promise<string[]> => fs.readdir(folder),
    async mkdir(path: string): Promise<void> {
      await fs.mkdir(path, { mode: 0o700 });
      await inheritOwner(path);
    },
    checkWritable: (path: string): Promise<void> => fs.access(path, fs.constants.W_OK),
  };
}

/** Turns "no such file" into `undefined`. Every other failure still throws. */
export async function orMissing<T>(work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (codeOf(error) === "ENOENT") return undefined;
    throw error;
  }
}
