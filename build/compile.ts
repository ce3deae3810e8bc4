/** Compiles src/main.ts into one executable. As a script: `compile.ts [--outfile PATH] [--version X]`. */
import { mkdir, mkdtemp, rename, rm } from "node:fs/promises";
import { basename, dirname, join, resolve } from "node:path";
import { parseArgs } from "node:util";

export const REPOSITORY = resolve(import.meta.dir, "..");

export interface CompileOptions {
  /** Default: dist/limpet. */
  outfile?: string;
  /** Replaces package.json's version. */
  version?: string;
  /** Another platform: Bun's name for it, and the Bun executable for that platform. */
  cross?: { target: string; runtime: string };
}

const FLAGS = [
  "--compile",
  "--minify",
  "--format=esm",
  "--splitting",
  "--trim-locales=en",
  // Without these two, the binary would read .env and run bunfig.toml's preloads from its working folder.
  "--no-compile-autoload-dotenv",
  "--no-compile-autoload-bunfig",
];

/** Machine code needs half the private memory of bytecode, but Bun makes it only for the platform that it runs on. */
const NATIVE_FLAGS = ["--aot"];
const CROSS_FLAGS = ["--bytecode", "--compile-jit-policy=1000"];

const INPUTS = ["src/**/*", "build/*.{service,conf}", "{package.json,bun.lock,tsconfig.json}"];

async function fingerprint(flags: string[]): Promise<string> {
  const hash = new Bun.CryptoHasher("sha256").update(JSON.stringify([Bun.revision, flags]));
  for (const pattern of INPUTS) {
    for (const path of (await Array.fromAsync(new Bun.Glob(pattern).scan(REPOSITORY))).sort()) {
      hash.update(`\0${path}\0`).update(await Bun.file(join(REPOSITORY, path)).bytes());
    }
  }
  return hash.digest("hex");
}

async function platformFlags(cross: CompileOptions["cross"]): Promise<string[]> {
  const isOurs = async (runtime: string): Promise<boolean> =>
    (await Bun.$`cmp --silent ${runtime} ${process.execPath}`.nothrow()).exitCode === 0;
  if (!cross || (await isOurs(cross.runtime))) return NATIVE_FLAGS;
  return [...CROSS_FLAGS, `--target=${cross.target}`, `--compile-executable-path=${cross.runtime}`];
}

/** Returns the executable's path. Does nothing if that file was built from the same sources and options. */
export async function compile(options: CompileOptions = {}): Promise<string> {
  const outfile = resolve(options.outfile ?? join(REPOSITORY, "dist/limpet"));
  const flags = [...FLAGS, ...(await platformFlags(options.cross))];
  if (options.version) flags.push("--define", `LIMPET_VERSION=${JSON.stringify(options.version)}`);

  const builtMs = Number(process.env.SOURCE_DATE_EPOCH) * 1000 || Date.now();
  const stamp = Bun.file(join(REPOSITORY, "node_modules/.cache/limpet", Bun.hash(outfile).toString(16)));
  const sources = await fingerprint(flags);
  const state = (): string => `${sources} ${Bun.file(outfile).size} ${Bun.file(outfile).lastModified}`;
  if ((await stamp.exists()) && (await stamp.text()) === state()) return outfile;

  // Built aside and renamed, since the old file may be running.
  await mkdir(dirname(outfile), { recursive: true });
  const stage = await mkdtemp(join(dirname(outfile), ".build-"));
  try {
    const staged = join(stage, basename(outfile));
    const build =
      await Bun.$`${process.execPath} build ${flags} --define LIMPET_BUILT_MS=${builtMs} --outfile ${staged} src/main.ts`
        .cwd(REPOSITORY)
        .quiet()
        .nothrow();
    if (build.exitCode !== 0) throw new Error(`cannot compile ${outfile}:\n${build.stderr}${build.stdout}`);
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
