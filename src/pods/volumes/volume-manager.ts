import type { Mount } from "../../cri/messages.ts";
import { Slots } from "../../system/async.ts";
import type { Cancel } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { keyOfReference, type PodRecord } from "../checkpoint/record.ts";
import type { Host, ProjectedFile } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { PodObjects } from "../objects/pod-objects.ts";
import type { TokenParts } from "../objects/tokens.ts";
import { Tokens } from "../objects/tokens.ts";
import { StepError } from "../plan/steps.ts";
import type { Environment } from "../spec/environment.ts";
import type { Container, Volume } from "../spec/pod.ts";
import { mountedVolumes, volumeReferences } from "../spec/traits.ts";
import { type CertificateParts, Certificates } from "./certificates.ts";
import { type ClaimParts, Claims } from "./claims.ts";
import type { VolumeBasics } from "./kind.ts";
import { isKnown, kindOf } from "./kinds.ts";
import { mountsOf } from "./mounts.ts";

export type VolumeParts = TokenParts &
  ClaimParts &
  CertificateParts &
  Pick<VolumeBasics, "claimedPaths"> & { host: Pick<Host, "files" | "mounts"> };

const UNWATCHED_REFRESH_MS = 300_000;

/** Sets up one pod's volumes, keeps them fresh, and tears them down. */
export class VolumeManager {
  /** They are good enough to start with. */
  ready = false;
  /** When `setUp` is next needed. */
  dueAtMs = 0;
  /** A token in them is missing, or was due to be replaced. */
  lacksToken = false;
  readonly claims: Claims;
  readonly certificates: Certificates;
  readonly #basics: VolumeBasics;
  readonly #tokens: Tokens;
  readonly #written = new Map<string, ProjectedFile[]>();
  readonly #swapping = new Slots(1);
  readonly #following = new Map<string, Cancel>();

  constructor(
    private readonly parts: VolumeParts,
    private readonly handle: PodHandle,
    private readonly inputs: Pick<PodObjects, "read" | "follow">,
    record: Pick<PodRecord, "claims" | "tokens" | "hostFiles" | "trustBundles" | "podCertificates">,
    hasRun: () => boolean,
    private readonly onOutdated: () => void,
  ) {
    this.#tokens = new Tokens(parts, handle, record.tokens, hasRun);
    this.certificates = new Certificates(parts, handle, record);
    this.claims = new Claims(parts, handle, record.claims);
    this.#basics = {
      handle,
      files: parts.host.files,
      mounts: parts.host.mounts,
      hostFiles: new Set(record.hostFiles),
      claims: this.claims,
      claimedPaths: parts.claimedPaths,
    };
  }

  get storedTokens(): PodRecord["tokens"] {
    return this.#tokens.stored;
  }

  get storedHostFiles(): PodRecord["hostFiles"] {
    const { hostFiles } = this.#basics;
    return hostFiles.size > 0 ? [...hostFiles].sort() : undefined;
  }

  readonly invalidate = (): void => {
    this.dueAtMs = 0;
    this.onOutdated();
  };

  /** Throws if anything is not up to date. Even then the volumes may be ready. */
  async setUp(signal: AbortSignal): Promise<void> {
    const { handle, inputs } = this;
    const { clock } = this.parts;
    this.dueAtMs = this.#follow() ? Infinity : clock.monotonicMs() + UNWATCHED_REFRESH_MS;
    const mounted = new Set(mountedVolumes(handle.pod).map(({ name }) => name));
    const failures: string[] = [];
    const warnings: string[] = [];
    const setUpOne = async (volume: Volume): Promise<void> => {
      const describe = (error: unknown): string =>
        `MountVolume.SetUp failed for volume "${volume.name}" : ${messageOf(error)}`;
      const warn = (error: unknown): void => void warnings.push(describe(error));
      try {
        await kindOf(volume).setUp(
          volume,
          {
            ...this.#basics,
            inputs,
            tokens: this.#tokens,
            certificates: this.certificates,
            written: this.#written,
            swapping: this.#swapping,
            wasReady: this.ready,
            warn,
          },
          signal,
        );
      } catch (error) {
        if (mounted.has(volume.name)) failures.push(describe(error));
      }
    };
    await Promise.all((handle.pod.spec.volumes ?? []).map(setUpOne));
    signal.throwIfAborted();
    this.lacksToken = this.#tokens.isAnyLacking;
    this.ready ||= failures.length === 0;
    const [first] = [...failures.sort(), ...warnings.sort()];
    const renewInMs = Math.min(this.#tokens.renewInMs, this.certificates.renewInMs);
    this.dueAtMs = first ? 0 : Math.min(this.dueAtMs, clock.monotonicMs() + Math.max(1000, renewInMs));
    if (first) throw new StepError("FailedMount", first);
  }

  async mountsOf(container: Container, env: Environment): Promise<Mount[]> {
    const endTurn = await this.#swapping.take(new AbortController().signal);
    return mountsOf(this.#basics, container, env).finally(endTurn);
  }

  async tearDown(): Promise<void> {
    const { handle } = this;
    const { host } = this.parts;
    this.unfollow();
    await host.files.remove(handle.layout.subPaths);
    for (const volume of handle.pod.spec.volumes?.filter(isKnown) ?? [])
      await kindOf(volume).tearDown(volume, this.#basics);
    // An orphan's volumes are not in its spec.
    await host.files.remove(handle.layout.mounts);
  }

  unfollow(): void {
    for (const cancel of this.#following.values()) cancel();
    this.#following.clear();
    this.#tokens.forget();
    this.#written.clear();
  }

  /** Says whether every object is watched. */
  #follow(): boolean {
    const references = volumeReferences(this.handle.pod);
    for (const reference of references) {
      const key = keyOfReference(reference);
      const cancel = this.#following.get(key) ?? this.inputs.follow(reference, this.invalidate);
      if (cancel) this.#following.set(key, cancel);
    }
    return references.every((reference) => this.#following.has(keyOfReference(reference)));
  }
}
