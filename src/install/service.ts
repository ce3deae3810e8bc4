/** What `install` and `uninstall` ask of systemd. */
import { basename, dirname } from "node:path";
import { withDeadline } from "../system/async.ts";
import type { Cancel } from "../system/clock.ts";
import { orMissing } from "../system/disk.ts";
import { ensureFolder } from "../system/durable.ts";
import { messageOf, oneLine, reasonOf } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import { lockFolder } from "../system/lock.ts";
import type { Outcome } from "../system/subprocess.ts";
import type { System } from "../system/system.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import { exists, GUARD_UNIT } from "./files.ts";

export const SERVICE = "limpet.service";
const NEVER = new AbortController().signal;

/** Longer than systemd's own 90 s for a start. */
const COMMAND_TIMEOUT_MS = 120_000;
const LOCK_FOLDER = "/run/limpet-install";
export const ENABLED_UNITS = "/etc/systemd/system/multi-user.target.wants";

/** Runs a program to its end, whatever its exit code. */
export async function attempt(
  system: System,
  argv: string[],
  timeoutMs = COMMAND_TIMEOUT_MS,
): Promise<Outcome & { stderr: string }> {
  let stderr = "";
  const late = (): Error => new Error(`${argv.join(" ")} did not end within ${timeoutMs / 1000} s`);
  const outcome = await withDeadline(system.clock, timeoutMs, NEVER, late, (signal) =>
    system.run({ argv, env: system.env, maxOutputBytes: 1 << 20 }, signal, (text) => {
      stderr += text;
    }),
  );
  return { ...outcome, stderr };
}

/** Runs a program that must succeed, and returns its output. */
export async function execute(system: System, argv: string[], timeoutMs?: number): Promise<string> {
  const { exit, stdout, stderr } = await attempt(system, argv, timeoutMs);
  if (exit !== 0) throw new Error(`${argv.join(" ")} failed: ${oneLine(stderr.trim()) || exit}`);
  return stdout.trim();
}

export function systemctl(system: System, ...args: string[]): Promise<string> {
  return execute(system, ["systemctl", ...args]);
}

/** False in a chroot, as when a disk image is being made. */
export function isBooted(): Promise<boolean> {
  return exists("/run/systemd/system");
}

export async function reload(system: System): Promise<void> {
  if (await isBooted()) await systemctl(system, "daemon-reload");
}

/** What systemd says of the service, or of another unit. Empty if systemd is not running. */
export async function serviceProperty(system: System, name: string, unit = SERVICE): Promise<string> {
  return (await isBooted()) ? systemctl(system, "show", "--value", `--property=${name}`, unit) : "";
}

export async function unitProperties<Name extends string>(
  system: System,
  unit: string,
  names: readonly Name[],
): Promise<Record<Name, string>> {
  const lines = (await systemctl(system, "show", `--property=${names.join()}`, unit)).split("\n");
  const shown = new Map(lines.map((line) => line.split(/=(.*)/, 2) as [string, string]));
  return Object.fromEntries(names.map((name) => [name, shown.get(name) ?? ""])) as Record<Name, string>;
}

/** In the order in which systemd reads them. The pattern itself may be a file's name. */
export async function pathsMatching(pattern: string): Promise<Set<string>> {
  const paths = await Array.fromAsync(new Bun.Glob(pattern).scan({ dot: true, onlyFiles: false })).catch(() => []);
  return new Set([pattern, ...paths.sort()]);
}

/** The content of each file that a unit's `EnvironmentFile=` lines name, and that can be read. */
export async function environmentFiles(system: System, unit: string): Promise<Buffer[]> {
  const shown = await serviceProperty(system, "EnvironmentFiles", unit);
  const contents: Buffer[] = [];
  for (const [pattern] of shown.matchAll(/^\/.*(?= \(ignore_errors=)/gm)) {
    for (const path of await pathsMatching(pattern)) {
      const bytes = await system.disk.read(path, MAX_FILE_BYTES).catch(() => undefined);
      if (bytes) contents.push(bytes);
    }
  }
  return contents;
}

/** The agent's process, or 0. */
export async function mainPid(system: System): Promise<number> {
  return Number(await serviceProperty(system, "MainPID"));
}

/** systemctl does not flush the link that it makes. */
export async function enable(system: System, unit: string, linkFolder = ENABLED_UNITS): Promise<void> {
  await systemctl(system, "enable", "--no-reload", unit);
  for (const folder of [linkFolder, dirname(linkFolder)]) await orMissing(system.disk.sync(folder));
}

/** The service's last lines, indented, or nothing if there is no journal. */
export async function recentLog(system: System): Promise<string> {
  const argv = ["journalctl", "--unit", SERVICE, "--lines=8", "--output=cat", "--no-pager"];
  const lines = (await execute(system, argv).catch(() => "")).split("\n").filter(Boolean);
  return lines.map((line) => `  ${oneLine(line)}\n`).join("");
}

export async function startGuard(system: System): Promise<void> {
  if (await isBooted()) await attempt(system, ["systemctl", "start", "--no-block", basename(GUARD_UNIT)]);
}

export async function tryLock(system: System): Promise<Cancel | undefined> {
  await ensureFolder(system.disk, LOCK_FOLDER);
  return lockFolder(loadLibc(), LOCK_FOLDER);
}

export async function isInstallerAtWork(system: System): Promise<boolean> {
  const unlock = await tryLock(system);
  unlock?.();
  return !unlock;
}

async function lock(system: System): Promise<Cancel> {
  let unlock = await tryLock(system);
  if (!unlock && (await isBooted())) {
    // If it is the guard that has the lock, a person comes first. Its steps are safe to repeat.
    await attempt(system, ["systemctl", "stop", basename(GUARD_UNIT)]);
    unlock = await tryLock(system);
    await startGuard(system);
  }
  if (!unlock) throw new Error("another install or uninstall is running. Wait for it.");
  return unlock;
}

function pathOf(error: unknown): unknown {
  return error instanceof Error && ("dest" in error ? error.dest : "path" in error ? error.path : undefined);
}

export function faultOf(error: unknown): string {
  return pathOf(error) ? `${pathOf(error)}: ${reasonOf(error)}` : messageOf(error);
}

/** For a person who has run a command. */
export function causeOf(error: unknown): string {
  return pathOf(error) ? `${faultOf(error)}. Correct that, and run it again.` : messageOf(error);
}

/** Readies this process to change the installation, or throws why it cannot. */
export function prepareToAdminister(system: System, command: string): void {
  if (process.geteuid?.() !== 0) throw new Error(`it needs root. Run: sudo limpet ${command}`);
  if (!Bun.which("systemctl", { PATH: system.env.PATH })) {
    throw new Error("systemctl was not found. Without systemd, have your init system run limpet and restart it.");
  }
  // The unprivileged agent must be able to reach what is installed, whatever the operator's umask.
  process.umask(0o022);
  // An SSH session that drops must not leave the work half done.
  process.on("SIGHUP", () => {});
}

/** The same, and this process is then alone until it ends or calls the result. */
export function administer(system: System, command: string): Promise<Cancel> {
  prepareToAdminister(system, command);
  return lock(system);
}
