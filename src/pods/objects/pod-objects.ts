import type { Settings } from "../../config/settings.ts";
import type { Reachability } from "../../kube/reachability.ts";
import { abortable, withDeadline } from "../../system/async.ts";
import type { Cancel, Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import { reasonOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import type { ObjectStore } from "../checkpoint/object-store.ts";
import { keyOfReference, keyOfServices, type PodRecord, sharedKey } from "../checkpoint/record.ts";
import { loginsInSecret } from "../images/docker-config.ts";
import type { PullSecret } from "../images/keyring.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Content } from "../spec/environment.ts";
import type { Resolver } from "../spec/naming.ts";
import { parseResolvConf } from "../spec/naming.ts";
import { environmentReferences, type Reference } from "../spec/traits.ts";
import type { ClusterObjects } from "./cluster-objects.ts";
import type { Copy, ObjectCache } from "./object-cache.ts";

export interface PodObjectsParts {
  settings: Pick<Settings, "resolvConf" | "given">;
  clock: Clock;
  disk: Disk;
  log: Log;
  reachability: Reachability;
  objects: ClusterObjects;
  objectCache: ObjectCache;
  checkpoints: { objects: ObjectStore };
}

type Stored = Pick<PodRecord, "read" | "runtimeHandler" | "resolver">;

/** How long a pod waits for a fresh copy of something that it has an older copy of. */
const PATIENCE_MS = 5000;
const MAX_AGE_MS = 5000;
/** The servers behind systemd-resolved's stub, whose own address is a pod's loopback. */
const RESOLVED_UPSTREAM = "/run/systemd/resolve/resolv.conf";

/** What one pod takes from the cluster and the device: fresh while that can be had, and else as it was last seen. */
export class PodObjects {
  readonly #held: Stored;

  constructor(
    private readonly parts: PodObjectsParts,
    private readonly handle: PodHandle,
    { read, runtimeHandler, resolver }: Stored,
  ) {
    this.#held = { read: { ...read }, runtimeHandler, resolver };
  }

  /** For the checkpoint. */
  stored(hasFinished: boolean): Stored {
    const read = hasFinished ? [] : Object.entries(this.#held.read);
    return { ...this.#held, read: Object.fromEntries(read.sort(([a], [b]) => (a < b ? -1 : 1))) };
  }

  /** Calls `listener` when the object changes. Undefined if there is no watch to spare. */
  follow(reference: Reference, listener: () => void): Cancel | undefined {
    const { objectCache, checkpoints } = this.parts;
    const { pod } = this.handle;
    const key = keyOfReference(reference);
    const unfollow = objectCache.follow(pod.metadata.namespace, reference, this.#copyOf(key), listener);
    if (!unfollow) return undefined;
    const unsubscribe = checkpoints.objects.unstuck.subscribe((unstuck) => {
      if (unstuck === sharedKey(pod, key)) listener();
    });
    return (): void => {
      unfollow();
      unsubscribe();
    };
  }

  /** A file of the device's, such as its hosts file. */
  async deviceFile(path: string): Promise<string> {
    try {
      return (await this.parts.disk.read(path, 1 << 20)).toString();
    } catch (error) {
      // On a device that boots with no network, resolv.conf may be a link to a file that is not there yet.
      this.parts.log.warn("cannot read a file for a pod", { file: path, cause: reasonOf(error) });
      return "";
    }
  }

  /** A sandbox keeps its resolver for life, and one made at boot may come before the network has named any server. */
  async resolver(): Promise<Resolver | undefined> {
    const { resolvConf, given } = this.parts.settings;
    if (!resolvConf) return undefined;
    let now = parseResolvConf(await this.deviceFile(resolvConf));
    const isStub = now.servers.length > 0 && now.servers.every((server) => /^127\.0\.0\.5[34]$/.test(server));
    if (isStub && !given.has("resolvConf")) now = parseResolvConf(await this.deviceFile(RESOLVED_UPSTREAM));
    if (now.servers.length > 0) this.#held.resolver = now;
    return this.#held.resolver ?? now;
  }

  /** Null for an optional object that does not exist. */
  async read(reference: Reference, signal: AbortSignal): Promise<Content | null> {
    const key = keyOfReference(reference);
    const what = `${reference.kind.toLowerCase()} "${reference.name}"`;
    const fresh = await this.#ask(this.#copyOf(key) !== undefined, what, signal, (it) =>
      this.#readCached(reference, it),
    );
    // The last copy of a required object is kept, since the pod is still running with it.
    const isNews = fresh || (fresh === null && reference.optional);
    const isHeldBack = isNews && !(await this.#keep(key, fresh, signal));
    const content = fresh === undefined || isHeldBack ? this.#copyOf(key, reference.optional) : fresh;
    if (!content && !reference.optional) throw new Error(`${what} not found`);
    return content ?? null;
  }

  async services(signal: AbortSignal): Promise<Record<string, string>> {
    const { pod, manifest } = this.handle;
    const key = keyOfServices(pod);
    // A static pod must start whatever becomes of the API server.
    const fresh = await this.#ask(Boolean(manifest ?? this.#copyOf(key)), "the Services", signal, () =>
      this.parts.objects.serviceVariables(pod.metadata.namespace, pod.spec.enableServiceLinks ?? true, this.#sinceMs()),
    );
    if (fresh) await this.#keep(key, fresh, signal);
    return this.#copyOf(key)?.text ?? {};
  }

  async runtimeHandler(signal: AbortSignal): Promise<string | undefined> {
    const { pod } = this.handle;
    const name = pod.spec.runtimeClassName;
    if (!name) return undefined;
    this.#held.runtimeHandler ??= await this.#ask(false, `RuntimeClass "${name}"`, signal, (scope) =>
      this.parts.objects.runtimeHandler(name, scope),
    );
    return this.#held.runtimeHandler;
  }

  /** Those that can be read. They are never stored: offline there is nothing to pull from. */
  async pullSecrets(signal: AbortSignal): Promise<PullSecret[]> {
    const { pod } = this.handle;
    const secrets: PullSecret[] = [];
    for (const { name } of pod.spec.imagePullSecrets ?? []) {
      if (!name) continue;
      const reference = { kind: "Secret", name } as const;
      const content = await this.#ask(false, name, signal, (scope) => this.#readCached(reference, scope)).catch(() =>
        signal.throwIfAborted(),
      );
      const warn = (message: string): void =>
        this.handle.recordEvent("Warning", "FailedToRetrieveImagePullSecret", message);
      try {
        if (content) secrets.push({ uid: content.uid, logins: loginsInSecret(content) });
        else warn(`Unable to retrieve the image pull secret ${name}`);
      } catch (error) {
        warn(`Unable to use the image pull secret ${name}: ${reasonOf(error)}`);
      }
    }
    return secrets;
  }

  /** Gets what is still lacking for starting containers, so that the checkpoint is whole before it is needed. */
  async prefetch(signal: AbortSignal): Promise<void> {
    const { pod } = this.handle;
    const missing = environmentReferences(pod).filter((each) => this.#copyOf(keyOfReference(each)) === undefined);
    await Promise.allSettled([
      this.#copyOf(keyOfServices(pod)) ?? this.services(signal),
      this.runtimeHandler(signal),
      ...missing.map((reference) => this.read(reference, signal)),
    ]);
  }

  /** Reads afresh what a start reads, so that one which follows within seconds need not wait for the network. */
  async refresh(signal: AbortSignal): Promise<void> {
    const reads = environmentReferences(this.handle.pod).map((reference) => this.read(reference, signal));
    await Promise.allSettled([this.services(signal), ...reads]);
  }

  /** A copy that only other pods have read does not count, since it may be older than this pod. */
  #copyOf(key: string, isOptional = false): Copy {
    const existed = this.#held.read[key];
    if (existed === undefined) return undefined;
    const latest = this.parts.checkpoints.objects.latest(sharedKey(this.handle.pod, key));
    if (!latest) return existed ? undefined : null;
    return latest.isDeleted && (isOptional || !existed) ? null : latest.content;
  }

  #readCached(reference: Reference, signal: AbortSignal): Promise<Content | null> {
    const { pod, createdAtMs } = this.handle;
    const held = this.parts.checkpoints.objects.latest(sharedKey(pod, keyOfReference(reference)))?.content;
    const since = { watchedMs: createdAtMs, unwatchedMs: this.#sinceMs() };
    return this.parts.objectCache.read(pod.metadata.namespace, reference, held, since, signal);
  }

  /** Stores what the cluster has answered, before the pod may use it. False if the pod must stay with its older copy. */
  async #keep(key: string, fresh: Content | null, signal: AbortSignal): Promise<boolean> {
    signal.throwIfAborted();
    const { objects } = this.parts.checkpoints;
    const { pod } = this.handle;
    const [{ uid }, shared] = [pod.metadata, sharedKey(pod, key)];
    const existed = this.#held.read[key];
    this.#held.read[key] = fresh !== null;
    await abortable(fresh ? objects.update(uid, shared, fresh) : objects.noteDeleted(uid, shared), signal);
    if (!objects.isHeldBack(shared)) return true;
    if (existed !== undefined) {
      this.#held.read[key] = existed;
      return false;
    }
    delete this.#held.read[key];
    throw new Error(`cannot store ${key}, so a reboot would bring an older copy back`);
  }

  /** An answer from before the pod arrived could lack what was created just ahead of it. */
  #sinceMs(): number {
    return Math.max(this.handle.createdAtMs, this.parts.clock.monotonicMs() - MAX_AGE_MS);
  }

  /** Undefined if there is no answer in time, and the pod can do without one. */
  async #ask<T>(
    canDoWithout: boolean,
    what: string,
    signal: AbortSignal,
    ask: (signal: AbortSignal) => Promise<T>,
  ): Promise<T | undefined> {
    const unreachable = (): Error => new Error(`cannot get ${what}: the API server does not answer`);
    try {
      if (!this.parts.reachability.isReachable) throw unreachable();
      // With no older copy, it waits for as long as the answer keeps arriving.
      if (!canDoWithout) return await abortable(ask(signal), signal);
      return await withDeadline(this.parts.clock, PATIENCE_MS, signal, unreachable, ask);
    } catch (error) {
      if (!canDoWithout || signal.aborted) throw error;
      return undefined;
    }
  }
}
