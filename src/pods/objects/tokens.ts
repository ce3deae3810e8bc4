import type { Settings } from "../../config/settings.ts";
import type { Reachability } from "../../kube/reachability.ts";
import { type Random, TokenBucket } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Projection } from "../spec/pod.ts";
import type { ClusterObjects } from "./cluster-objects.ts";

export interface TokenParts {
  settings: Pick<Settings, "checkpointSecrets">;
  clock: Clock;
  random: Random;
  reachability: Reachability;
  objects: Pick<ClusterObjects, "token">;
}

const DAY_MS = 86_400_000;
/** For each token. Every change to the pod or its ConfigMaps brings another try for one that is refused. */
const REQUESTS = { burst: 20, refillMs: 60_000 };

/** One pod's service-account tokens. Their times are in uptime, since a token ages while the device sleeps. */
export class Tokens {
  readonly #held = new Map<string, { data: string; renewAtMs: number }>();
  /** The keys of those that were due, and could not be had when last asked for. */
  readonly #lacking = new Set<string>();
  readonly #requests = new Map<string, { allowance: TokenBucket; failure?: unknown }>();

  constructor(
    private readonly parts: TokenParts,
    private readonly handle: PodHandle,
    stored: Record<string, string> | undefined,
    private readonly hasRun: () => boolean,
  ) {
    // How long the device was off is not known, so a stored one is replaced as soon as it can be.
    for (const [key, data] of Object.entries((parts.settings.checkpointSecrets && stored) || {}))
      this.#held.set(key, { data, renewAtMs: 0 });
  }

  get stored(): Record<string, string> | undefined {
    if (!this.parts.settings.checkpointSecrets || this.#held.size === 0) return undefined;
    return Object.fromEntries([...this.#held].map(([key, { data }]) => [key, data]));
  }

  get isAnyLacking(): boolean {
    return this.#lacking.size > 0;
  }

  get renewInMs(): number {
    return Math.min(...[...this.#held.values()].map(({ renewAtMs }) => renewAtMs - this.parts.clock.uptimeMs()));
  }

  /** If there is no new one, a pod that has run before or is offline goes on with its old one, or with none. */
  async get(
    volumeName: string,
    { path, audience, expirationSeconds = 3600 }: NonNullable<Projection["serviceAccountToken"]>,
    warn: (error: unknown) => void,
    signal: AbortSignal,
  ): Promise<string | undefined> {
    const { clock, random, reachability, objects } = this.parts;
    const { metadata, spec } = this.handle.pod;
    const key = `${volumeName}/${path}`;
    const held = this.#held.get(key);
    const askedAtMs = clock.uptimeMs();
    if (held && askedAtMs < held.renewAtMs) return held.data;
    try {
      if (!reachability.isReachable) throw new Error("the API server does not answer");
      const request = { serviceAccount: spec.serviceAccountName ?? "default", audience, expirationSeconds };
      const asked = this.#requests.get(key) ?? { allowance: new TokenBucket(REQUESTS.burst, REQUESTS.refillMs) };
      this.#requests.set(key, asked);
      if (!asked.allowance.take(askedAtMs)) throw asked.failure ?? new Error("it has been asked for too often");
      const { token, lifeMs } = await objects.token(metadata, request, signal).catch((error) => {
        asked.failure = error;
        throw error;
      });
      const renewAtMs = askedAtMs + Math.min(DAY_MS, 0.8 * lifeMs) - 10_000 * random();
      this.#held.set(key, { data: token, renewAtMs });
      this.#lacking.delete(key);
      return token;
    } catch (error) {
      this.#lacking.add(key);
      const failure = new Error(`failed to fetch token: ${messageOf(error)}`);
      if (!this.hasRun() && reachability.isReachable) throw failure;
      warn(failure);
      return held?.data;
    }
  }

  forget(): void {
    this.#held.clear();
  }
}
