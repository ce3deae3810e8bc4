/** Compiles src/main.ts into one executable. As a script: `compile.ts [--outfile PATH] [--version X]`. */
import { mkdir, mkdtemp, rename, rm } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { mapWithoutReserving } from "./no-reserve.ts";

export const REPOSITORY = resolve(import.meta.dir, "..");

export interface CompileOptions {
  /** Default: dist/limpet. */
  outfile?: string;
  /** Replaces package.json's version. */
  version?: string;
  /** Default: this machine's. */
  platform?: Platform;
}

export interface Platform {
  /** Like `linux-arm64-musl`. */
  name: string;
  /** The Bun executable for it. */
  runtime: string;
  /** What runs that executable on this machine: nothing more for its own platform, or an emulator. */
  launcher?: string[] | undefined;
}

const FLAGS = [
  "--compile",
  "--minify",
  "--format=esm",
  "--splitting",
  "--trim-locales=en",
  // No text can become code, and the build can leave out what only such code could use.
  "--disallow-code-generation-from-strings=strict",
  // Without these two, the binary would read .env and run bunfig.toml's preloads from its working folder.
  "--no-compile-autoload-dotenv",
  "--no-compile-autoload-bunfig",
];

const BYTECODE_FLAGS = ["--bytecode", "--compile-jit-policy=1000"];

const INPUTS = [
  "src/**/*",
  "build/*.{service,conf,timer}",
  "build/no-reserve.ts",
  "{package.json,bun.lock,tsconfig.json}",
];

async function fingerprint(command: string[]): Promise<string> {
  const hash = new Bun.CryptoHasher("sha256").update(JSON.stringify([Bun.revision, command]));
  for (const pattern of INPUTS) {
    for (const path of (await Array.fromAsync(new Bun.Glob(pattern).scan(REPOSITORY))).sort()) {
      hash.update(`\0${path}\0`).update(await Bun.file(join(REPOSITORY, path)).bytes());
    }
  }
  return hash.digest("hex");
}

/** Machine code needs half the private memory of bytecode, but only the platform's own Bun can make it. */
async function buildCommand(platform: Platform): Promise<string[]> {
  const { name, runtime, launcher } = platform;
  // musl's Bun has no way to map its table without reserving it: see no-reserve.ts.
  const isMusl = (await Bun.file(runtime).slice(0, 4096).text()).includes("/lib/ld-musl-");
  const flags = [...FLAGS, "--define", `LIMPET_PLATFORM="${name.replace(/(-musl)?$/, isMusl ? "-musl" : "")}"`];
  if (launcher && !isMusl) return [...launcher, runtime, "build", ...flags, "--aot"];
  const target = [`--target=bun-${name}`, `--compile-executable-path=${runtime}`];
  return [process.execPath, "build", ...flags, ...BYTECODE_FLAGS, ...(runtime === process.execPath ? [] : target)];
}

/** Returns the executable's path. Does nothing if that file was built from the same sources and options. */
export async function compile(options: CompileOptions = {}): Promise<string> {
  const outfile = resolve(options.outfile ?? join(REPOSITORY, "dist/limpet"));
  const own = { name: `linux-${process.arch}`, runtime: process.execPath, launcher: [] };
  const command = await buildCommand(options.platform ?? own);
  if (options.version) command.push("--define", `LIMPET_VERSION=${JSON.stringify(options.version)}`);

  const builtMs = Number(process.env.SOURCE_DATE_EPOCH) * 1000 || Date.now();
  const stamp = Bun.file(join(REPOSITORY, "node_modules/.cache/limpet", Bun.hash(outfile).toString(16)));
  const sources = await fingerprint(command);
  const state = (): string => `${sources} ${Bun.file(outfile).size} ${Bun.file(outfile).lastModified}`;
  if ((await stamp.exists()) && (await stamp.text()) === state()) return outfile;

  // Built aside and renamed, since the old file may be running.
  await mkdir(dirname(outfile), { recursive: true });
  const stage = await mkdtemp(join(dirname(outfile), ".build-"));
  try {
    const staged = join(stage, basename(outfile));
    const build = await Bun.$`${command} --define LIMPET_BUILT_MS=${builtMs} --outfile ${staged} src/main.ts`
      .cwd(REPOSITORY)
      .quiet()
      .nothrow();
    if (build.exitCode !== 0) throw new Error(`cannot compile ${outfile}:\n${build.stderr}${build.stdout}`);
    if (command.includes("--aot")) await mapWithoutReserving(staged);
    await rename(staged, outfile);
  } finally {
    await rm(stage, { recursive: true, force: true });
  }
  await Bun.write(stamp, state());
  return outfile;
}

if (import.meta.main) {
  const { values } = parseArgs({ options: { outfile: { type: "string" }, version: { type: "string" } } });
  console.error(`Built ${await compile(values)}`);
}
