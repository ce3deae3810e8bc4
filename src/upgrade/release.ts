/** A signed release, as this device sees it: whether there is one for it, and how its binary is got. */
import type { KeyObject } from "node:crypto";
import { open, statfs } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { digest, SELF } from "../install/files.ts";
import type { Disk } from "../system/disk.ts";
import { codeOf, messageOf } from "../system/errors.ts";
import { PLATFORM } from "../system/version.ts";
import { formatBytes } from "../values/quantity.ts";
import { unpack } from "./delta.ts";
import type { Downloader } from "./downloader.ts";
import {
  type Build,
  type Download,
  MANIFEST,
  MAX_MANIFEST_BYTES,
  type Manifest,
  readManifest,
  SIGNATURE,
} from "./manifest.ts";
import { BadFile, HttpRefusal } from "./release-server.ts";

export interface Destination {
  /** Where the verified binary goes. */
  path: string;
  /** The binaries that a delta may start from. */
  bases: string[];
  /** How much the disk must have free besides the binary and its download. */
  spareBytes: number;
}

export interface DownloadProgress {
  begin(download: Download): void;
  advance(bytes: number): void;
  end(): void;
}

/** The bytes of an ELF header that give its class, byte order and machine. */
async function machineOf(path: string): Promise<string> {
  const header = Buffer.from(await Bun.file(path).slice(0, 20).arrayBuffer());
  return header.toString("hex", 0, 6) + header.toString("hex", 18);
}

export class Release {
  private constructor(
    readonly manifest: Manifest,
    private readonly downloader: Downloader,
    private readonly disk: Disk,
  ) {}

  static async read(downloader: Downloader, disk: Disk, keys: KeyObject[], keyFile: string): Promise<Release> {
    const bytes = await downloader.small(MANIFEST, MAX_MANIFEST_BYTES);
    const signature = await downloader.small(SIGNATURE, 1024);
    const where = downloader.server.urlOf(MANIFEST);
    return new Release(readManifest({ bytes, signature, where }, keys, keyFile), downloader, disk);
  }

  /** Throws if the release has no binary for this platform. */
  get build(): Build {
    const { version, platforms } = this.manifest;
    const build = platforms[PLATFORM];
    if (build) return build;
    const others = Object.keys(platforms).join(", ") || "no platform";
    throw new Error(
      `limpet ${version} is for ${others}, and this device needs ${PLATFORM}. Release that platform too.`,
    );
  }

  /** Resolves to the path of the download, which the caller removes once it will not be needed again. */
  async fetch({ path, bases, spareBytes }: Destination, progress: DownloadProgress): Promise<string> {
    const held = new Map<string | undefined, string>([[undefined, SELF]]);
    for (const base of bases) held.set(await digest(base), base);
    const usable = this.build.downloads.filter(({ base }) => held.has(base)).sort((a, b) => a.size - b.size);
    for (const download of usable) {
      const part = join(dirname(path), `.${basename(path)}.${download.sha256.slice(0, 16)}.part`);
      await checkRoom(dirname(path), download.size - Bun.file(part).size + this.build.size + spareBytes);
      try {
        progress.begin(download);
        await this.downloader.large(download, part, progress.advance).finally(progress.end);
        await this.#unpack(download, part, held.get(download.base) ?? SELF, path);
        return part;
      } catch (error) {
        const isMissing = error instanceof HttpRefusal && [403, 404, 410].includes(error.status);
        if (isMissing || Bun.file(part).size === 0) await this.disk.remove(part);
        if (!(isMissing || error instanceof BadFile) || download === usable.at(-1)) throw error;
      }
    }
    throw new Error(`limpet ${this.manifest.version} has no download for this binary. Make the release again.`);
  }

  /** The file gets its name, and the right to run, only once it has been verified. */
  async #unpack(download: Download, part: string, base: string, path: string): Promise<void> {
    const { disk, build } = this;
    const scratch = join(dirname(path), `.${basename(path)}.tmp`);
    await disk.remove(scratch);
    try {
      await using file = await open(scratch, "wx", 0o600);
      let size = 0;
      for await (const piece of unpack(part, base)) {
        size += piece.length;
        if (size > build.size) break;
        await file.writeFile(piece);
      }
      await file.sync();
      if ((await digest(scratch)) !== build.sha256) throw new Error("it is not the one that was signed");
      if ((await machineOf(scratch)) !== (await machineOf(SELF))) throw new Error(`it is not for ${PLATFORM}`);
      await file.chmod(0o755);
    } catch (error) {
      await disk.remove(scratch);
      // A fault of the disk says nothing about the download.
      if (/^E[A-Z]+$/.test(codeOf(error) ?? "")) throw error;
      await disk.remove(part);
      throw new BadFile(this.downloader.server.urlOf(download.file), `gives no usable binary: ${messageOf(error)}`);
    }
    await disk.rename(scratch, path);
    await disk.sync(dirname(path));
  }
}

/** Checked first, so that no data is spent on what cannot be stored. */
async function checkRoom(folder: string, neededBytes: number): Promise<void> {
  const { bavail, bsize } = await statfs(folder);
  if (bavail * bsize >= neededBytes) return;
  throw new Error(
    `the disk is too full: ${folder} has ${formatBytes(bavail * bsize)} free, and the upgrade needs ${formatBytes(neededBytes)}. Free some space.`,
  );
}
