/** A disk that keeps few promises: what was not synced may be lost at a power cut, in any combination. */
import { basename, dirname, resolve } from "node:path";
import { Topic } from "../../../src/system/async.ts";
import type { Clock } from "../../../src/system/clock.ts";
import type { Disk } from "../../../src/system/disk.ts";
import type { Dice } from "./time.ts";

type Inode =
  { kind: "file"; data: Buffer; synced: boolean; mode: number } | { kind: "link"; target: string } | { kind: "folder" };

/** Every path on a disk. */
export type Image = Map<string, Inode>;

/** One system call's effect on a folder. It reaches the disk whole or not at all. */
type Change = [path: string, inode: Inode | undefined][];

const WRITE_MS = 3;

export function systemError(code: string): Error {
  return Object.assign(new Error(code), { code });
}

function apply(image: Image, change: Change): void {
  for (const [path, inode] of change) {
    if (inode) image.set(path, inode);
    else image.delete(path);
  }
}

function follow(image: Image, path: string): Inode | undefined {
  const inode = image.get(path);
  return inode?.kind === "link" ? follow(image, resolve(dirname(path), inode.target)) : inode;
}

export function textIn(image: Image, path: string): string | undefined {
  const inode = follow(image, path);
  return inode?.kind === "file" ? inode.data.toString() : undefined;
}

export class SimDisk {
  /** Published before each step of a write, such as `rename /a/b`. A listener may cut the power, or throw an error. */
  readonly writing = new Topic<string>();
  /** Published after each step of a write. */
  readonly written = new Topic();
  full = false;
  readOnly = false;
  /** Writes wait for this. */
  stalled: Promise<void> | undefined;
  live: Image = new Map([["/", { kind: "folder" }]]);
  #durable: Image = new Map(this.live);
  #unsynced: Change[] = [];

  constructor(private readonly dice: Dice) {}

  /** Puts a file in place durably, as an installer would. `undefined` removes it. */
  put(path: string, content: string | { linkTo: string } | undefined): void {
    const inode: Inode | undefined =
      typeof content === "string"
        ? { kind: "file", data: Buffer.from(content), synced: true, mode: 0o600 }
        : content && { kind: "link", target: content.linkTo };
    const change: Change = [[path, inode]];
    for (let up = dirname(path); !this.#durable.has(up); up = dirname(up)) change.push([up, { kind: "folder" }]);
    for (const image of [this.live, this.#durable]) apply(image, change);
  }

  /** Every set of unsynced changes that could survive a power cut now, each with no unsynced content. */
  *worstImages(): Generator<Image> {
    for (let set = 0; set < 2 ** Math.min(8, this.#unsynced.length); set++) {
      yield this.#image(
        (at) => ((set >> (at % 8)) & 1) === 1,
        () => 0,
      );
    }
  }

  cutPower(): void {
    const { dice } = this;
    this.live = this.#image(
      () => dice.chance(0.5),
      (length) => dice.pick([0, dice.between(0, length), length]),
    );
    this.#durable = new Map(this.live);
    this.#unsynced = [];
  }

  /** The disk as one boot sees it. Once `off` aborts, no call has an effect or returns. */
  mount(clock: Clock, off: AbortSignal): Disk {
    const write = async (step: string, effect: () => void): Promise<void> => {
      await new Promise<void>((done) => clock.after(WRITE_MS, done));
      await this.stalled;
      this.writing.publish(step);
      if (off.aborted) return new Promise(() => {});
      if (this.readOnly) throw systemError("EROFS");
      effect();
      this.written.publish();
    };
    const add = (step: string, path: string, inode: Inode): Promise<void> =>
      write(`${step} ${path}`, () => {
        if (this.live.has(path)) throw systemError("EEXIST");
        this.#existing(dirname(path));
        // A full disk still has room for an empty file's name.
        if (this.full && inode.kind === "file") this.#change([[path, { ...inode, data: Buffer.alloc(0) }]]);
        if (this.full) throw systemError("ENOSPC");
        this.#change([[path, inode]]);
      });
    return {
      read: async (path, maxBytes) => {
        const inode = this.#existing(path);
        if (inode.kind !== "file") throw systemError("EISDIR");
        if (inode.data.length > maxBytes) throw systemError("EFBIG");
        return inode.data;
      },
      create: (path, data, mode) => add("create", path, { kind: "file", data: Buffer.from(data), synced: false, mode }),
      symlink: (target, path) => add("symlink", path, { kind: "link", target }),
      mkdir: (path) => add("mkdir", path, { kind: "folder" }),
      sync: (path) => write(`sync ${path}`, () => this.sync(path)),
      rename: (from, to) =>
        write(`rename ${to}`, () => {
          const inode = this.live.get(from);
          if (!inode) throw systemError("ENOENT");
          this.#change([
            [from, undefined],
            [to, inode],
          ]);
        }),
      remove: (path) => write(`remove ${path}`, () => this.live.has(path) && this.#change([[path, undefined]])),
      readlink: async (path) => {
        const inode = this.live.get(path);
        if (inode?.kind !== "link") throw systemError(inode ? "EINVAL" : "ENOENT");
        return inode.target;
      },
      list: async (folder) => {
        this.#existing(folder);
        return [...this.live.keys()].filter((path) => path !== "/" && dirname(path) === folder).map((p) => basename(p));
      },
      checkWritable: async (path) => {
        this.#existing(path);
        if (this.readOnly) throw systemError("EROFS");
      },
    };
  }

  sync(path: string): void {
    const inode = this.#existing(path);
    if (inode.kind === "file") inode.synced = true;
    // As on Linux's file systems, syncing a folder commits the making of it too.
    const inFolder = (change: Change): boolean =>
      change.some(
        ([each, made]) => dirname(each) === path || (made?.kind === "folder" && `${path}/`.startsWith(`${each}/`)),
      );
    for (const change of this.#unsynced.filter(inFolder)) apply(this.#durable, change);
    this.#unsynced = this.#unsynced.filter((change) => !inFolder(change));
  }

  #existing(path: string): Inode {
    const inode = follow(this.live, path);
    if (!inode) throw systemError("ENOENT");
    return inode;
  }

  #change(change: Change): void {
    apply(this.live, change);
    this.#unsynced.push(change);
  }

  #image(survives: (at: number) => boolean, keptBytes: (length: number) => number): Image {
    const image = new Map(this.#durable);
    for (const [at, change] of this.#unsynced.entries()) if (survives(at)) apply(image, change);
    for (const [path, inode] of [...image].sort(([a], [b]) => a.length - b.length)) {
      if (!image.has(dirname(path))) image.delete(path);
      else if (inode.kind === "file" && !inode.synced)
        image.set(path, { ...inode, data: inode.data.subarray(0, keptBytes(inode.data.length)), synced: true });
    }
    return image;
  }
}
