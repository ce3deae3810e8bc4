/** The Kubernetes version that the Node reports. It follows the API server's, so that no upgrade has to wait for limpet. */
import * as v from "valibot";
import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { type Problem, problem } from "../problems/problem.ts";
import { IDLE_MS, Topic } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { minorOf, versionBeside } from "../system/version.ts";

/** Kubernetes supports a kubelet up to this many minor versions behind the API server, and none ahead. */
const MAX_MINORS_BEHIND = 3;
const ASK_EVERY_MS = 24 * 3_600_000;
/** An upgrade of the server ends the connection, but so does a bad link, on which each question costs. */
const ASK_AGAIN_MS = { usual: 600_000, metered: 3_600_000 };

const VersionSchema = v.object({ gitVersion: v.string(), emulationMinor: v.optional(v.string()) });

export class ReportedVersion {
  readonly changed = new Topic();
  #server: { name: string; minor: number } | undefined;
  #askedMs = Number.NEGATIVE_INFINITY;
  #isSuspect = true;

  constructor(
    private readonly settings: Settings,
    private readonly clock: Clock,
  ) {}

  /** Undefined while it waits for the server's. */
  get known(): string | undefined {
    if (this.settings.given.has("kubeletVersion")) return this.settings.kubeletVersion;
    return this.#server && versionBeside(this.#server.minor);
  }

  readonly suspectUpgrade = (): void => {
    this.#isSuspect = true;
  };

  async ask(api: Api, signal: AbortSignal): Promise<void> {
    const { gitVersion, emulationMinor } = await api.call({ method: "GET", path: "/version" }, VersionSchema, signal);
    this.#server = { name: gitVersion.slice(0, 64), minor: Number(emulationMinor) || minorOf(gitVersion) };
  }

  /** Asks only just after a renewal, when the server is known to answer. */
  async run(api: Api, renewed: Pick<Topic, "next">, problems: ProblemBoard, signal: AbortSignal): Promise<never> {
    for (;;) {
      await renewed.next(this.clock, IDLE_MS, signal);
      if (!(await this.#askIfDue(api, signal))) continue;
      problems.report("version", this.skew());
      this.changed.publish();
    }
  }

  /** Resolves to whether the server has just answered. */
  async #askIfDue(api: Api, signal: AbortSignal): Promise<boolean> {
    const nowMs = this.clock.monotonicMs();
    const againMs = ASK_AGAIN_MS[this.settings.metered ? "metered" : "usual"];
    if (nowMs - this.#askedMs < (this.#isSuspect ? againMs : ASK_EVERY_MS)) return false;
    this.#askedMs = nowMs;
    try {
      await this.ask(api, signal);
      this.#isSuspect = false;
      return true;
    } catch (error) {
      signal.throwIfAborted();
      // The heartbeat reports what is wrong with the connection.
      this.#isSuspect = !hasStatus(error, 403, 404);
      return false;
    }
  }

  describe(): string {
    return `the API server is ${this.#server?.name}, and the Node reports ${this.known}`;
  }

  skew(): Problem | undefined {
    if (!this.#server) return undefined;
    const behind = this.#server.minor - minorOf(this.known ?? "");
    if (!(behind < 0 || behind > MAX_MINORS_BEHIND)) return undefined;
    const remedy = `Put this in the config file: kubeletVersion: v1.${this.#server.minor}.0`;
    return problem("version-skew", this.describe(), remedy);
  }
}
