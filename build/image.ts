/** Makes the gateway's container image as an OCI archive, with nothing but tar. It holds limpet and the C library. */
import { existsSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { tarball } from "./deb.ts";

/** By the architecture's name in OCI: GNU's name for it, and the loader that its binary asks for. */
const ARCHITECTURES = {
  amd64: { triplet: "x86_64-linux-gnu", loader: "lib64/ld-linux-x86-64.so.2", node: "x64" },
  arm64: { triplet: "aarch64-linux-gnu", loader: "lib/ld-linux-aarch64.so.1", node: "arm64" },
} as const;
const LIBRARIES = ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0"];
const LIBRARY_LICENCE = "/usr/share/doc/libc6/copyright";
const OCI = "application/vnd.oci.image";

export const imageName = (version: string): string => `localhost/limpet:${version.replace("+", "_")}`;

const digestOf = (bytes: Uint8Array): string => `sha256:${Bun.CryptoHasher.hash("sha256", bytes, "hex")}`;

/**
 * Writes limpet-image-linux-ARCH.tar into `folder`, and returns its path. `binary` is one for glibc, which is copied
 * from this machine. Without a glibc for that architecture there is a warning, and no image.
 */
export async function buildImageArchive(
  binary: string,
  version: string,
  architecture: keyof typeof ARCHITECTURES,
  folder: string,
): Promise<string | undefined> {
  const { triplet, loader, node } = ARCHITECTURES[architecture];
  const loaderName = loader.slice(loader.indexOf("/") + 1);
  const own = node === process.arch ? ["/lib64", "/usr/lib"] : [];
  const source = [`/lib/${triplet}`, `/usr/${triplet}/lib`, ...own].find((place) =>
    [loaderName, ...LIBRARIES].every((name) => existsSync(join(place, name))),
  );
  if (!source) {
    console.error(`WARNING: no image for ${architecture}. For one: sudo apt install libc6-${architecture}-cross`);
    return undefined;
  }
  const layer = await tarball({
    limpet: [Bun.file(binary), 0o755],
    [loader]: [Bun.file(join(source, loaderName)), 0o755],
    ...Object.fromEntries(LIBRARIES.map((name) => [`lib/${name}`, [Bun.file(join(source, name)), 0o755]])),
    ...(existsSync(LIBRARY_LICENCE) && { [LIBRARY_LICENCE]: [Bun.file(LIBRARY_LICENCE), 0o644] }),
  });

  const blobs: Record<string, Uint8Array> = {};
  const add = (type: string, content: Uint8Array | object): object => {
    const bytes = content instanceof Uint8Array ? content : Buffer.from(JSON.stringify(content));
    blobs[`blobs/${digestOf(bytes).replace(":", "/")}`] = bytes;
    return { mediaType: `${OCI}.${type}`, digest: digestOf(bytes), size: bytes.length };
  };
  const platform = { architecture, os: "linux" };
  const config = add("config.v1+json", {
    ...platform,
    config: { Entrypoint: ["/limpet"], User: "65532:65532", Env: ["LD_LIBRARY_PATH=/lib"] },
    rootfs: { type: "layers", diff_ids: [digestOf(Bun.gunzipSync(layer))] },
  });
  const layers = [add("layer.v1.tar+gzip", layer)];
  const manifest = add("manifest.v1+json", { schemaVersion: 2, mediaType: `${OCI}.manifest.v1+json`, config, layers });
  const name = imageName(version);
  const annotations = { "io.containerd.image.name": name, "org.opencontainers.image.ref.name": name };
  const index = {
    schemaVersion: 2,
    mediaType: `${OCI}.index.v1+json`,
    manifests: [{ ...manifest, platform, annotations }],
  };
  const path = join(folder, `limpet-image-linux-${node}.tar`);
  const files = {
    "oci-layout": JSON.stringify({ imageLayoutVersion: "1.0.0" }),
    "index.json": JSON.stringify(index),
    ...blobs,
  };
  const stage = await mkdtemp(join(tmpdir(), "limpet-image-"));
  try {
    for (const [file, content] of Object.entries(files)) await Bun.write(join(stage, file), content);
    const fixed = ["--owner=root:0", "--group=root:0", "--mode=0644", `--mtime=@${process.env.SOURCE_DATE_EPOCH ?? 0}`];
    await Bun.$`tar -C ${stage} ${fixed} -cf ${resolve(path)} ${Object.keys(files)}`.quiet();
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
  return path;
}
