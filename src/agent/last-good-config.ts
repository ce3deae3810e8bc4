/**
 * Keeps a service alive through a bad change of its settings. The agent stores each set of files, flags and environment
 * variables with which it has been Ready, and goes back to that set. Run by hand it stores none, and a bad config ends it.
 */
import { join } from "node:path";
import * as v from "valibot";
import type { Arguments } from "../config/arguments.ts";
import type { ConfigError } from "../config/config-error.ts";
import { damageIn, refuseToDropPods } from "../config/damage.ts";
import { KUBELETS_ROOT } from "../config/options.ts";
import type { Written } from "../config/resolve.ts";
import { StoredFlags } from "../config/running-agent.ts";
import { configPath, readWritten, type Settings, settingsOf } from "../config/settings.ts";
import { hasCode, type Problem, ProblemError, problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import { writeDurably } from "../system/durable.ts";
import { StateFile } from "../system/state-file.ts";
import type { System } from "../system/system.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";
import { type SpareKubeconfig, spareKubeconfig, storeKubeconfig } from "./last-good-kubeconfig.ts";

const RECHECK_MS = 10_000;
/** What systemd, or limpet's own unit, tells each run. These are no settings, and are never stored or brought back. */
const OF_THIS_RUN =
  /^((LIMPET|SYSTEMD|WATCHDOG|LISTEN|MEMORY_PRESSURE)_\w+|\w+_DIRECTORY|INVOCATION_ID|JOURNAL_STREAM|NOTIFY_SOCKET|MAINPID\w*)$/;

/** What stands beside the config file. The file itself is kept as it is, for `limpet install` to put back. */
const Surrounding = v.object({
  version: v.literal(1),
  flags: StoredFlags,
  variables: v.record(v.string(), v.string()),
  dropIns: v.array(v.object({ path: v.string(), base64: v.string() })),
});
type Surrounding = v.InferOutput<typeof Surrounding>;

/** All that an operator can change. No config file counts as an empty one. */
interface Snapshot {
  config: Buffer;
  surrounding: Surrounding;
}

/** What an agent is started with. */
export interface Setup {
  settings: Settings;
  env: System["env"];
  /** Why the present config is not in use, if it is not. */
  refusal?: Problem;
}

/** The unit names the file. In the kubelet's place it goes where `kubeadm reset` removes it. */
function fileOf({ env, invokedAs }: System): string | undefined {
  const isKubeletService = invokedAs === "kubelet" && env.INVOCATION_ID;
  return env.LIMPET_LAST_GOOD_CONFIG ?? (isKubeletService ? join(KUBELETS_ROOT, "last-good-config.yaml") : undefined);
}

function surroundingOf(args: Arguments, dropIns: Written["dropIns"], env: System["env"]): Surrounding {
  const variables = Object.entries(env).flatMap(([name, value]) =>
    value === undefined || OF_THIS_RUN.test(name) ? [] : [[name, value]],
  );
  return {
    version: 1,
    flags: [...args.flags],
    variables: Object.fromEntries(variables),
    dropIns: dropIns.map(({ path, bytes }) => ({ path, base64: bytes.toString("base64") })),
  };
}

function surroundingFile({ disk }: System, configFile: string): StateFile<Surrounding> {
  return new StateFile(disk, `${configFile}.json`, Surrounding, { maxBytes: 4 * MAX_FILE_BYTES });
}

/** For a service whose command line cannot be read. Undefined if it has never been Ready. */
export async function lastGoodArguments(system: System): Promise<Arguments | undefined> {
  const file = fileOf(system);
  const stored =
    file &&
    (await surroundingFile(system, file)
      .read()
      .catch(() => undefined));
  return stored ? { flags: new Map(stored.flags), positionals: [] } : undefined;
}

/** Empty if none are stored beside that last good config, or this user may not read them. */
export async function lastGoodVariables(system: System, configFile: string): Promise<System["env"]> {
  const stored = surroundingFile(system, configFile).read();
  return (await stored.catch(() => undefined))?.variables ?? {};
}

export class LastGoodConfig {
  readonly #file: string | undefined;
  readonly #surroundingFile: StateFile<Surrounding> | undefined;
  #good: Snapshot | undefined;
  /** As last read. Undefined if a file could not be read. */
  #present: Snapshot | undefined;
  /** The present settings, unless they have never been valid. */
  #settings: Settings | undefined;
  #failedTrial: ProblemError | undefined;
  /** What the fallback has in place of the kubeconfig. */
  #spare: SpareKubeconfig | undefined;

  constructor(
    private readonly args: Arguments,
    private readonly system: System,
    /** What is wrong with the command line, if `args` are the last good ones in its place. */
    private readonly flagError?: ConfigError,
  ) {
    this.#file = fileOf(system);
    if (this.#file) this.#surroundingFile = surroundingFile(system, this.#file);
  }

  /**
   * Calls `start` with the present settings or, if those cannot be used, with the last good ones. The caller owes that
   * a `start` which throws leaves nothing behind.
   */
  async start<T>(start: (setup: Setup) => Promise<T>): Promise<T> {
    try {
      if (this.#failedTrial) throw this.#failedTrial;
      this.#settings = await this.#loadPresent();
      return await start({ settings: this.#settings, env: this.system.env });
    } catch (error) {
      const fallback = await this.fallback();
      if (!fallback || !hasCode(error, "config-invalid", "state-unwritable")) throw error;
      const { message, remedy } = error.problem;
      const refusal = problem(
        "config-invalid",
        `${message}. limpet runs on the last config with which it was Ready`,
        remedy,
      );
      return start({ ...fallback, refusal }).catch(() => Promise.reject(error));
    }
  }

  /** The last good settings or kubeconfig, if the present ones differ from them and are therefore on trial. */
  async fallback(): Promise<Setup | undefined> {
    const { disk, env } = this.system;
    const older = await this.#olderSettings();
    const setup = older ?? (this.#settings && { settings: this.#settings, env });
    const spare = this.#file && setup ? await spareKubeconfig(disk, setup.settings) : undefined;
    // Beside changed settings, a sound kubeconfig is believed. It may hold the only credential that still works.
    this.#spare = older && !spare?.isNeeded ? undefined : spare;
    if (!setup || !this.#spare) return older;
    return { ...setup, settings: { ...setup.settings, kubeconfig: this.#spare.path } };
  }

  /** The present settings, if a kubeconfig that is sound has given way to the last good one. */
  withPresentKubeconfig(): Setup | undefined {
    if (!this.#spare || this.#spare.isNeeded || !this.#settings) return undefined;
    return { settings: this.#settings, env: this.system.env };
  }

  async #olderSettings(): Promise<Setup | undefined> {
    if (!this.#good || Bun.deepEquals(this.#good, this.#present)) return undefined;
    const settings = await settingsOf(this.#written(this.#good), this.system).catch(() => undefined);
    const ofThisRun = Object.entries(this.system.env).filter(([name]) => OF_THIS_RUN.test(name));
    return settings && { settings, env: { ...Object.fromEntries(ofThisRun), ...this.#good.surrounding.variables } };
  }

  /** Makes the next `start` use the last good settings. */
  failTrial(why: string): void {
    const remedy = "Correct the change. To try it again as it is, restart the service.";
    this.#failedTrial = new ProblemError(
      "config-invalid",
      `the node did not return with its changed ${this.#spare && !this.#spare.isNeeded ? "kubeconfig" : "settings"}: ${why}`,
      remedy,
    );
  }

  /** For an agent that is Ready on the present settings. */
  async store(): Promise<void> {
    if (!this.#file || !this.#present) return;
    await this.#surroundingFile?.write(this.#present.surrounding);
    await writeDurably(this.system.disk, this.#file, this.#present.config);
    if (this.#settings) await storeKubeconfig(this.system.disk, this.#settings);
  }

  /** Resolves once a file has been changed, and the settings are valid. */
  async untilCorrected(signal: AbortSignal): Promise<void> {
    const refused = this.#present;
    for (;;) {
      await sleep(this.system.clock, RECHECK_MS, signal);
      if (await this.#spare?.isOutdated()) return;
      const settings = await this.#loadPresent().catch(() => undefined);
      if (settings && !Bun.deepEquals(this.#present, refused)) return;
    }
  }

  async #readGood(): Promise<Snapshot | undefined> {
    const { disk, env } = this.system;
    const config = this.#file && (await disk.read(this.#file, MAX_FILE_BYTES).catch(() => undefined));
    if (!config) return undefined;
    // Version 0.2.0 stored only the config file.
    const surrounding = await this.#surroundingFile?.read().catch(() => undefined);
    return { config, surrounding: surrounding ?? surroundingOf(this.args, [], env) };
  }

  #written({ config, surrounding }: Snapshot): Written {
    const args = { flags: new Map(surrounding.flags), positionals: [] };
    return {
      args,
      config: { path: configPath(args, this.system.env), bytes: config },
      dropIns: surrounding.dropIns.map(({ path, base64 }) => ({
        path,
        isDropIn: true,
        bytes: Buffer.from(base64, "base64"),
      })),
    };
  }

  async #loadPresent(): Promise<Settings> {
    const { args, system } = this;
    this.#good = await this.#readGood();
    this.#present = undefined;
    if (this.flagError) throw this.flagError;
    const written = await readWritten(args, system);
    const config = written.config?.bytes ?? Buffer.alloc(0);
    this.#present = { config, surrounding: surroundingOf(args, written.dropIns, system.env) };
    const settings = await settingsOf(written, system);
    if (Bun.deepEquals(this.#good, this.#present)) return settings;

    const good = this.#good && this.#written(this.#good);
    for (const file of [{ path: configPath(args, system.env), bytes: config }, ...written.dropIns]) {
      const before = [good?.config ?? [], good?.dropIns ?? []].flat().find(({ path }) => path === file.path);
      const damage = before && damageIn(file, before.bytes);
      if (damage) throw damage;
    }
    if (good) await refuseToDropPods(settings, system.disk);
    return settings;
  }
}
