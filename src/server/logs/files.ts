/** One run's log is a live file and those rotated out of it, which are renamed and removed while they are read. */
import { constants, type FileHandle, open, readdir, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { orMissing } from "../../system/disk.ts";

/** A pod that can write in the log folder must not be able to aim a reader at another file, or to hang it on a pipe. */
const FLAGS = constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK;

export interface LogFile {
  handle: FileHandle;
  inode: bigint;
  /** Whether it was the live file when it was opened. */
  live: boolean;
  /** Its name if it is rotated, and otherwise that of the newest that was. Later files sort after this. */
  place: string;
}

export class LogFiles {
  constructor(private readonly livePath: string) {}

  /** The rotated files' names, oldest first. */
  async rotated(): Promise<string[]> {
    const prefix = `${basename(this.livePath)}.`;
    const names = (await orMissing(readdir(dirname(this.livePath)))) ?? [];
    return names.filter((name) => name.startsWith(prefix) && /^\d{8}-\d{6}$/.test(name.slice(prefix.length))).sort();
  }

  async isLive({ inode }: LogFile): Promise<boolean> {
    return (await orMissing(stat(this.livePath, { bigint: true })))?.ino === inode;
  }

  /** Opens the file that follows `current`, or with none the oldest. */
  async after(current?: LogFile): Promise<LogFile | undefined> {
    for (;;) {
      const names = await this.rotated();
      for (const name of names.filter((each) => each > (current?.place ?? ""))) {
        const file = await this.#open(name, false);
        if (file && file.inode !== current?.inode) return file;
        await file?.handle.close();
      }
      const live = await this.#openLive(names);
      if (live === "rotated") continue;
      if (live?.inode !== current?.inode) return live;
      await live?.handle.close();
      return undefined;
    }
  }

  /** Opens the file that precedes `current`, or with none the newest. */
  async before(current?: LogFile): Promise<LogFile | undefined> {
    for (;;) {
      const names = await this.rotated();
      const live = current ? undefined : await this.#openLive(names);
      if (live === "rotated") continue;
      const isOlder = (name: string): boolean =>
        !current || name < current.place || (current.live && name === current.place);
      const name = names.findLast(isOlder);
      return live ?? (name === undefined ? undefined : this.#open(name, false));
    }
  }

  /** `rotated` if a rotation since `names` were listed has put another file between them and the live one. */
  async #openLive(names: string[]): Promise<LogFile | undefined | "rotated"> {
    const file = await this.#open(names.at(-1) ?? "", true);
    const namesNow = await this.rotated().catch(() => names);
    if (namesNow.at(-1) === names.at(-1)) return file;
    await file?.handle.close();
    return "rotated";
  }

  async #open(place: string, live: boolean): Promise<LogFile | undefined> {
    const handle = await orMissing(open(live ? this.livePath : join(dirname(this.livePath), place), FLAGS));
    const found = await handle?.stat({ bigint: true }).catch(() => undefined);
    if (handle && found?.isFile()) return { handle, inode: found.ino, live, place };
    await handle?.close();
    return undefined;
  }
}
