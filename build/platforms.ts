/** The platforms of a release, and the Bun for each. */
import { copyFile, mkdir } from "node:fs/promises";
import { join } from "node:path";
import { debianPackages, isRoot } from "../test/support/tools.ts";
import { type Platform, REPOSITORY } from "./compile.ts";

/** `bun` is the package that holds Bun for that platform, `deb` its Debian architecture, and `cpu` QEMU's name for it. */
export const PLATFORMS = {
  "linux-x64": { bun: "bun-linux-x64", deb: "amd64", cpu: "x86_64" },
  "linux-arm64": { bun: "bun-linux-aarch64", deb: "arm64", cpu: "aarch64" },
  "linux-x64-musl": { bun: "bun-linux-x64-musl", deb: undefined, cpu: undefined },
  "linux-arm64-musl": { bun: "bun-linux-aarch64-musl", deb: undefined, cpu: undefined },
} as const;

export type PlatformName = keyof typeof PLATFORMS;

/** Each platform's Bun ends up inside a binary, so it is installed from the lock file, which has its hash. */
async function installRuntimes(): Promise<string> {
  const folder = join(REPOSITORY, "node_modules/.cache/limpet/runtimes");
  await mkdir(folder, { recursive: true });
  for (const file of ["package.json", "bun.lock"]) await copyFile(join(REPOSITORY, file), join(folder, file));
  const flags = ["--frozen-lockfile", "--ignore-scripts", "--os=linux", "--cpu=*", "--libc=*"];
  await Bun.$`${process.execPath} install ${flags}`.cwd(folder).quiet();
  return join(folder, "node_modules/@oven");
}

/** Undefined if this machine cannot run that platform's Bun, which leaves it with bytecode. */
async function launcherFor(name: PlatformName, runtime: string): Promise<string[] | undefined> {
  const { cpu, deb } = PLATFORMS[name];
  if (!cpu) return undefined;
  const runs = async (launcher: string[]): Promise<boolean> =>
    (await Bun.$`${[...launcher, runtime]} --version`.quiet().nothrow()).exitCode === 0;
  if (name === `linux-${process.arch}` && (await runs([]))) return [];
  const packages = ["qemu-user-static", `libc6-${deb}-cross`];
  if (isRoot) await debianPackages(...packages);
  const emulator = [`qemu-${cpu}-static`, "-L", `/usr/${cpu}-linux-gnu`];
  if (await runs(emulator)) return emulator;
  console.error(
    `WARNING: limpet-${name} will be bytecode, which needs twice the memory. For machine code: sudo apt install ${packages.join(" ")}`,
  );
  return undefined;
}

export async function platformNamed(name: PlatformName): Promise<Platform> {
  const runtime = join(await installRuntimes(), PLATFORMS[name].bun, "bin/bun");
  return { name, runtime, launcher: await launcherFor(name, runtime) };
}
