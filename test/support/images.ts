/** Container images made from the local busybox, so that no test pulls from outside. */
import { createHash } from "node:crypto";
import { copyFile, mkdir, symlink } from "node:fs/promises";
import { join } from "node:path";
import type { Json } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import { must } from "./process.ts";
import { GO_ARCH } from "./tools.ts";

/** Present on every host with a runtime. Its default command is sh. */
export const BUSYBOX = "localhost/busybox:1";
export const PAUSE = "localhost/pause:1";

export interface ImageOptions {
  /** Fields of the image's configuration, such as Cmd, Entrypoint, Env, User and WorkingDir. */
  config?: Json;
  /** More files, by path. */
  files?: Record<string, string | Uint8Array>;
  /** Default: this machine's architecture and busybox. */
  base?: { architecture: string; busybox: string };
}

export interface Image {
  config: Uint8Array;
  /** An uncompressed tar archive. */
  layer: Uint8Array;
}

export const digest = (bytes: Uint8Array): string => `sha256:${createHash("sha256").update(bytes).digest("hex")}`;

export async function buildImage({ config, files = {}, base }: ImageOptions = {}): Promise<Image> {
  const { architecture = GO_ARCH, busybox = "/bin/busybox" } = base ?? {};
  const dir = tempDir("image");
  const root = join(dir, "root");
  await mkdir(join(root, "bin"), { recursive: true });
  await must(["install", "-d", "-m", "1777", join(root, "tmp")]);
  await copyFile(busybox, join(root, "bin/busybox"));
  const applets = (await must(["/bin/busybox", "--list"])).trim().split("\n");
  await Promise.all(
    applets.filter((name) => name !== "busybox").map((name) => symlink("busybox", join(root, "bin", name))),
  );
  for (const [path, content] of Object.entries(files)) await Bun.write(join(root, path), content);
  await must(["tar", "-C", root, "--sort=name", "--mtime=@0", "-cf", join(dir, "layer.tar"), "."]);
  const layer = await Bun.file(join(dir, "layer.tar")).bytes();
  const description = {
    architecture,
    os: "linux",
    config: { Env: ["PATH=/bin"], Cmd: ["sh"], ...config },
    rootfs: { type: "layers", diff_ids: [digest(layer)] },
  };
  return { config: Buffer.from(JSON.stringify(description)), layer };
}

/** The image as `docker save` would write it. */
export function imageArchive(name: string, { config, layer }: Image): Promise<Uint8Array> {
  const manifest = JSON.stringify([{ Config: "config.json", RepoTags: [name], Layers: ["layer.tar"] }]);
  return new Bun.Archive({ "manifest.json": manifest, "config.json": config, "layer.tar": layer }).bytes();
}
