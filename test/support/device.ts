/** What a device's operator would put on it or do to it: plugins, a wrong clock, replaced files. */
import { chmod, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Agent } from "./agent.ts";
import type { Json } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import type { KeyPair } from "./pki.ts";
import { must } from "./process.ts";
import { DEBIAN_PACKAGES, debianPackages } from "./tools.ts";

/** A heartbeat each second. */
export const FAST = ["--node-lease-duration-seconds=4"];
export const EXEC_V1 = "client.authentication.k8s.io/v1";

export const inSeconds = (seconds: number): Date => new Date(Date.now() + seconds * 1000);

/** Replaces a file in one step, as a careful provisioning tool would. */
export async function replaceFile(path: string, text: string, mode = 0o600): Promise<string> {
  const scratch = `${path}.${crypto.randomUUID()}`;
  await writeFile(scratch, text);
  await chmod(scratch, mode);
  await rename(scratch, path);
  return path;
}

/** A credential plugin that counts its runs, and whose behaviour a test can change at any time. */
export class Plugin {
  readonly dir = tempDir("plugin");
  readonly path = join(this.dir, "plugin");

  static async create(script = "exit 1"): Promise<Plugin> {
    const plugin = new Plugin();
    await replaceFile(plugin.path, `#!/bin/sh\ncd ${plugin.dir}\necho >> runs\n. ./script\n`, 0o755);
    await plugin.does(script);
    return plugin;
  }

  async does(script: string): Promise<void> {
    await replaceFile(join(this.dir, "script"), script);
  }

  prints(status: Json, apiVersion = EXEC_V1): Promise<void> {
    return this.does(printing(status, apiVersion));
  }

  async runs(): Promise<number> {
    const file = Bun.file(join(this.dir, "runs"));
    return (await file.exists()) ? file.size : 0;
  }

  /** A kubeconfig's `user`. */
  user(exec: Json = {}): Json {
    return { exec: { apiVersion: EXEC_V1, command: this.path, interactiveMode: "Never", ...exec } };
  }
}

export function printing(status: Json, apiVersion = EXEC_V1): string {
  return `cat <<'END'\n${JSON.stringify({ apiVersion, kind: "ExecCredential", status })}\nEND\n`;
}

export const pairStatus = ({ cert, key }: KeyPair): Json => ({ clientCertificateData: cert, clientKeyData: key });

/** A wall clock for one process, by libfaketime. Offsets are like "+400d" or "-2h"; timers are left alone. */
export class WrongClock {
  private constructor(
    private readonly file: string,
    readonly env: Record<string, string>,
  ) {}

  static async at(offset: string): Promise<WrongClock> {
    await debianPackages(...DEBIAN_PACKAGES.clock);
    const library = (await must(["dpkg", "-L", "libfaketime"])).match(/.*libfaketimeMT\.so\.1$/m)?.[0] ?? "";
    const file = await replaceFile(join(tempDir("clock"), "offset"), offset);
    const env = { FAKETIME_TIMESTAMP_FILE: file, FAKETIME_NO_CACHE: "1", FAKETIME_DONT_FAKE_MONOTONIC: "1" };
    return new WrongClock(file, { ...env, LD_PRELOAD: library });
  }

  static in1970(): Promise<WrongClock> {
    return WrongClock.at(`-${Math.floor(Date.now() / 1000) - 86_400}`);
  }

  async set(offset: string): Promise<void> {
    await replaceFile(this.file, offset);
  }
}

/** Waits until the agent itself has counted that many more renewals. */
export async function untilRenewals(agent: Agent, count: number): Promise<void> {
  const renewals = async (): Promise<number> => (await agent.status()).heartbeat.renewals;
  const target = (await renewals()) + count;
  await agent.until(`${count} more renewals`, async () => (await renewals()) >= target);
}

export async function untilRotations(agent: Agent, count: number): Promise<void> {
  const enough = async (): Promise<boolean> => (await agent.status()).credential.rotations >= count;
  await agent.until(`${count} rotations`, enough, 100_000);
}
