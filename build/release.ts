/** `npm run release`: the binaries, Debian packages and images, their checksums, and what `limpet upgrade` needs. */
import { existsSync, realpathSync } from "node:fs";
import { mkdir, readdir, rm } from "node:fs/promises";
import { basename, join, resolve } from "node:path";
import * as v from "valibot";
import { version } from "../package.json";
import { reasonOf } from "../src/system/errors.ts";
import { MANIFEST, Version } from "../src/upgrade/manifest.ts";
import { readFlags, refuse } from "../test/support/flags.ts";
import { compile, REPOSITORY } from "./compile.ts";
import { buildDeb } from "./deb.ts";
import { buildImageArchive } from "./image.ts";
import { PLATFORMS, type PlatformName, platformNamed } from "./platforms.ts";
import { readSigningKey, signRelease } from "./sign.ts";

const ALL = Object.keys(PLATFORMS);
const USAGE = `Usage: npm run release -- [--only PLATFORM]... [--sign KEY [--previous DIR]... [--rollout PERCENT]]\nPlatforms: ${ALL.join(", ")}`;

const [one, many] = [{ type: "string" }, { type: "string", multiple: true }] as const;
const { only, sign, previous, rollout } = readFlags({ only: many, sign: one, previous: many, rollout: one }, USAGE);
const names = [...new Set(only?.flatMap((list) => list.split(",")) ?? ALL)].map((name) =>
  ALL.includes(name) ? (name as PlatformName) : refuse(`--only: ${JSON.stringify(name)} is not a platform\n${USAGE}`),
);

const output = join(REPOSITORY, "dist/release");
// npm runs a script in the repository, wherever the command was typed.
const typed = (path: string): string => resolve(process.env.INIT_CWD ?? ".", path);
if (!sign && (previous || rollout)) refuse(`--previous and --rollout need --sign\n${USAGE}`);
const rolloutPercent = Number(/^(\d+(?:\.\d+)?)%?$/.exec(rollout ?? "100")?.[1]);
if (!(rolloutPercent <= 100)) refuse(`--rollout: ${JSON.stringify(rollout)} is not a percentage from 0 to 100`);
const key =
  sign !== undefined &&
  (await readSigningKey(typed(sign)).catch((error: unknown) => refuse(`--sign: ${sign}: ${reasonOf(error)}`)));
if (key && !v.is(Version, version)) refuse(`package.json: version ${version} is not like 1.2.3 or 1.2.3-rc.1`);
const real = (path: string): string => (existsSync(path) ? realpathSync(path) : path);
for (const [flag, paths] of Object.entries({ sign: sign ? [sign] : [], previous: previous ?? [] })) {
  const doomed = paths.find((path) => `${real(typed(path))}/`.startsWith(`${real(output)}/`));
  if (doomed) refuse(`--${flag}: ${doomed} is in dist/release, which is about to be replaced. Move it elsewhere.`);
}
const earlier = (name: string, folders = previous ?? []): string[] =>
  folders.map((folder) => join(typed(folder), `limpet-${name}`)).filter((path) => existsSync(path));
for (const folder of previous ?? []) {
  if (names.every((name) => earlier(name, [folder]).length === 0)) {
    refuse(`--previous: ${folder} has none of ${names.map((name) => `limpet-${name}`).join(", ")}`);
  }
  const before = await Bun.file(join(typed(folder), MANIFEST))
    .json()
    .then((manifest) => v.parse(Version, manifest.version))
    .catch(() => undefined);
  if (before && Bun.semver.order(before, version) >= 0) {
    console.error(
      `WARNING: ${folder} is ${before}, and devices that run it will not take ${version}. Raise "version" in package.json.`,
    );
  }
}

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

if (key) {
  console.error("Compressing and signing");
  const binaries = Object.fromEntries(
    names.map((name) => [name, { path: join(output, `limpet-${name}`), previous: earlier(name) }]),
  );
  built.push(...(await signRelease({ key, version, rolloutPercent, binaries, folder: output })));
}

let sums = "";
for (const path of built.sort()) {
  const bytes = await Bun.file(path).bytes();
  sums += `${Bun.CryptoHasher.hash("sha256", bytes, "hex")}  ${basename(path)}\n`;
  console.error(`${(bytes.length / 1e6).toFixed(1).padStart(6)} MB  dist/release/${basename(path)}`);
}
await Bun.write(join(output, "SHA256SUMS"), sums);
