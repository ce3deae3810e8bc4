/** `npm run release`: every platform's binary, the Debian packages, the images and their checksums. */
import { mkdir, readdir, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { version } from "../package.json";
import { readFlags, refuse } from "../test/support/flags.ts";
import { compile, REPOSITORY } from "./compile.ts";
import { buildDeb } from "./deb.ts";
import { buildImageArchive } from "./image.ts";
import { PLATFORMS, type PlatformName, platformNamed } from "./platforms.ts";

const ALL = Object.keys(PLATFORMS);
const USAGE = `Usage: npm run release -- [--only PLATFORM]...\nPlatforms: ${ALL.join(", ")}`;

const { only } = readFlags({ only: { type: "string", multiple: true } }, USAGE);
const names = [...new Set(only?.flatMap((list) => list.split(",")) ?? ALL)].map((name) =>
  ALL.includes(name) ? (name as PlatformName) : refuse(`--only: ${JSON.stringify(name)} is not a platform\n${USAGE}`),
);

const output = join(REPOSITORY, "dist/release");
await mkdir(output, { recursive: true });
// A binary that is up to date stays, since one that needs an emulator takes minutes to compile.
for (const file of await readdir(output)) {
  if (!names.some((name) => file === `limpet-${name}`)) await rm(join(output, file), { recursive: true });
}

const built: string[] = [];
for (const name of names) {
  const platform = await platformNamed(name);
  console.error(`Compiling limpet-${name}${platform.launcher?.length ? " under emulation, which takes minutes" : ""}`);
  const binary = await compile({ outfile: join(output, `limpet-${name}`), platform });
  const { deb } = PLATFORMS[name];
  built.push(binary, ...(deb ? [await buildDeb(binary, version, deb, output)] : []));
  const image = deb && (await buildImageArchive(binary, version, deb, output));
  if (image) built.push(image);
}

let sums = "";
for (const path of built.sort()) {
  const bytes = await Bun.file(path).bytes();
  sums += `${Bun.CryptoHasher.hash("sha256", bytes, "hex")}  ${basename(path)}\n`;
  console.error(`${(bytes.length / 1e6).toFixed(1).padStart(6)} MB  dist/release/${basename(path)}`);
}
await Bun.write(join(output, "SHA256SUMS"), sums);
