/**
 * Keeps a service alive through a bad config file. The unit names a file in LIMPET_LAST_GOOD_CONFIG, in which the agent
 * stores each config with which it has been Ready. Run by hand it has no such file, and a bad config ends it.
 */
import type { Arguments } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { configPath, readConfig, type Settings, settingsWith } from "../config/settings.ts";
import { hasCode, type Problem, problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import { writeDurably } from "../system/durable.ts";
import type { System } from "../system/system.ts";
import { MAX_FILE_BYTES } from "../values/yaml.ts";

const RECHECK_MS = 10_000;

export class LastGoodConfig {
  readonly #file: string | undefined;
  /** The config file as last read: empty if there is none, and undefined if it could not be read. */
  #tried: Buffer | undefined;

  constructor(
    private readonly args: Arguments,
    private readonly system: System,
  ) {
    this.#file = system.env.LIMPET_LAST_GOOD_CONFIG;
  }

  /**
   * Calls `start` with the config file's settings or, if those cannot be used, with the last good ones. `refusal` then
   * says why. The caller owes that a `start` which throws leaves nothing behind.
   */
  async start<T>(start: (settings: Settings, refusal?: Problem) => Promise<T>): Promise<T> {
    const { args, system } = this;
    const good = await this.#good();
    try {
      return await start(await this.#load(good));
    } catch (error) {
      if (!good || this.#tried?.equals(good) || !hasCode(error, "config-invalid", "state-unwritable")) throw error;
      const { message, remedy } = error.problem;
      const refusal = problem(
        "config-invalid",
        `${message}. limpet runs on the last config with which it was Ready`,
        remedy,
      );
      try {
        return await start(await settingsWith(args, system, { path: configPath(args), bytes: good }), refusal);
      } catch {
        throw error;
      }
    }
  }

  /** For an agent that is Ready on the config file's own settings. No file is stored as an empty one. */
  async store(): Promise<void> {
    if (this.#file) await writeDurably(this.system.disk, this.#file, this.#tried ?? "");
  }

  /** Resolves once the config file has been changed, and its settings are valid. */
  async untilCorrected(signal: AbortSignal): Promise<void> {
    const refused = this.#tried;
    for (;;) {
      await sleep(this.system.clock, RECHECK_MS, signal);
      const settings = await this.#load(await this.#good()).catch(() => undefined);
      if (settings && !Bun.deepEquals(this.#tried, refused)) return;
    }
  }

  async #good(): Promise<Buffer | undefined> {
    return this.#file ? this.system.disk.read(this.#file, MAX_FILE_BYTES).catch(() => undefined) : undefined;
  }

  async #load(good: Buffer | undefined): Promise<Settings> {
    const text = await readConfig(this.args, this.system);
    // A file that was saved just before a power cut comes back empty, which must not pass for "run no pods".
    if (text?.bytes.length === 0 && good?.length) {
      throw new ConfigError(text.path, "it is empty", "Write it again, or remove it to use the defaults.");
    }
    this.#tried = text?.bytes ?? Buffer.alloc(0);
    return settingsWith(this.args, this.system, text);
  }
}
