import { relative, resolve } from "node:path";
import type { Mount } from "../../cri/messages.ts";
import type { Cancel } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { type Inputs, keyOfReference } from "../config/inputs.ts";
import type { ProjectedFile } from "../host/host.ts";
import type { PodState } from "../managed-pod.ts";
import { type Content, downwardValue, type Environment, expand } from "../spec/environment.ts";
import { own } from "../spec/fields.ts";
import type { Container, Projection, Volume } from "../spec/pod.ts";
import { amountOf, podLimit } from "../spec/resources.ts";
import { userOf } from "../spec/security.ts";
import { plannedContainers, projectionOf, referenceIn, volumeReferences } from "../spec/traits.ts";

const DAY_MS = 86_400_000;
const UNWATCHED_REFRESH_MS = 300_000;

function bytesAt({ text, binary }: Content, key: string): Buffer | undefined {
  const plain = own(text, key);
  if (plain !== undefined) return Buffer.from(plain);
  const encoded = own(binary, key);
  return encoded === undefined ? undefined : Buffer.from(encoded, "base64");
}

/** One pod's volumes. */
export class Volumes {
  /** When `sync` is next needed, though nothing has changed. */
  dueAtMs = 0;
  /** By volume and path. Their times are in uptime, since a token ages while the device sleeps. */
  readonly #tokens = new Map<string, { data: Buffer; renewAtMs: number }>();
  readonly #following = new Map<string, Cancel>();
  /** What went wrong in this `sync` without keeping the pod from starting. */
  #shortfalls: string[] = [];

  constructor(
    private readonly state: PodState,
    private readonly inputs: Inputs,
  ) {}

  readonly invalidate = (): void => {
    this.dueAtMs = 0;
    this.state.touch();
  };

  /** Throws if anything is not up to date. Even then the volumes may be good enough to start with. */
  async sync(signal: AbortSignal): Promise<void> {
    const { state } = this;
    const { clock } = state.context.system;
    this.dueAtMs = Number.POSITIVE_INFINITY;
    this.#shortfalls = [];
    if (!this.#follow()) this.dueAtMs = clock.monotonicMs() + UNWATCHED_REFRESH_MS;
    const mounted = new Set(
      plannedContainers(state.pod).flatMap((each) => each.volumeMounts?.map(({ name }) => name) ?? []),
    );
    const failures = await Promise.all(
      (state.pod.spec.volumes ?? []).map((volume) =>
        this.#setUp(volume, signal).then(
          () => [],
          (error) => (mounted.has(volume.name) ? [this.#describe(volume, error)] : []),
        ),
      ),
    );
    signal.throwIfAborted();
    state.volumesReady ||= failures.flat().length === 0;
    const [first] = [...failures.flat(), ...this.#shortfalls];
    if (first) throw new Error(first);
    const leftMs = Math.min(...[...this.#tokens.values()].map(({ renewAtMs }) => renewAtMs - clock.uptimeMs()));
    this.dueAtMs = Math.min(this.dueAtMs, clock.monotonicMs() + Math.max(1000, leftMs));
  }

  unfollow(): void {
    for (const cancel of this.#following.values()) cancel();
    this.#following.clear();
    this.#tokens.clear();
  }

  async mountsOf(container: Container, env: Environment): Promise<Mount[]> {
    const { pod, layout, context } = this.state;
    const mounts: (Mount & { containerPath: string; hostPath: string })[] = [];
    const projected = new Set<string>();
    for (const [index, mount] of (container.volumeMounts ?? []).entries()) {
      const volume = pod.spec.volumes?.find(({ name }) => name === mount.name);
      if (!volume) throw new Error(`cannot find volume "${mount.name}" to mount into container "${container.name}"`);
      const needed = (name: string): string => {
        const value = env.get(name);
        if (!value) throw new Error(`missing value for ${name}`);
        return value;
      };
      const subPath = mount.subPathExpr ? expand(mount.subPathExpr, needed) : mount.subPath;
      const whole = volume.hostPath?.path ?? layout.volume(volume.name);
      const hostPath = subPath ? layout.subPath(container.name, index) : whole;
      if (subPath) {
        const twoWay = mount.mountPropagation === "Bidirectional";
        await context.host.bindSubPath(whole, subPath, hostPath, twoWay).catch((error) => {
          // An expanded path may hold the value of a Secret.
          const why = mount.subPathExpr ? "" : `: ${messageOf(error)}`;
          throw new Error(
            `failed to prepare subPath for volumeMount "${mount.name}" of container "${container.name}"${why}`,
          );
        });
      }
      if (projectionOf(volume)) projected.add(whole);
      mounts.push({
        containerPath: mount.mountPath.replace(/^\/?/, "/"),
        hostPath,
        readOnly: mount.readOnly || projectionOf(volume) !== undefined,
        seLinuxRelabel: !volume.hostPath,
        propagation: mount.mountPropagation,
      });
    }
    // The runtime cannot make a mount point inside a volume that it has mounted read-only.
    for (const inner of mounts) {
      const [outer] = mounts
        .map(({ containerPath, hostPath }) => ({
          hostPath,
          path: relative(resolve(containerPath), resolve(inner.containerPath)),
        }))
        .filter(({ path }) => path !== "" && !path.startsWith(".."))
        .sort((a, b) => a.path.length - b.path.length);
      if (outer && projected.has(outer.hostPath))
        await context.host.makeMountPoint(outer.hostPath, outer.path, inner.hostPath);
    }
    return mounts;
  }

  /** Says whether every object is watched. */
  #follow(): boolean {
    const { context, pod, record } = this.state;
    const references = volumeReferences(pod);
    for (const reference of references) {
      const key = keyOfReference(reference);
      if (this.#following.has(key)) continue;
      const cancel = context.objectCache.follow(
        pod.metadata.namespace,
        reference,
        record.objects[key],
        this.invalidate,
      );
      if (cancel) this.#following.set(key, cancel);
    }
    return references.every((reference) => this.#following.has(keyOfReference(reference)));
  }

  #describe({ name }: Volume, error: unknown): string {
    return `MountVolume.SetUp failed for volume "${name}" : ${messageOf(error)}`;
  }

  async #setUp(volume: Volume, signal: AbortSignal): Promise<void> {
    const { context, pod, layout, volumesReady } = this.state;
    const { host, allotment } = context;
    const { hostPath, emptyDir, configMap } = volume;
    if (hostPath) return volumesReady ? undefined : host.checkHostPath(hostPath.path, hostPath.type ?? "");
    const path = layout.volume(volume.name);
    const group = pod.spec.securityContext?.fsGroup;
    const projection = projectionOf(volume);
    const inMemory = projection ? !configMap : emptyDir?.medium === "Memory";
    const limits = [
      amountOf("memory", emptyDir?.sizeLimit),
      podLimit(pod, "memory"),
      allotment.allocatable.memoryBytes,
    ];
    const memoryBytes = inMemory ? Math.min(...limits.filter((limit) => limit > 0), 2 ** 40) : undefined;
    if (!projection) return host.makeVolume(path, { memoryBytes, group });
    const { sources, defaultMode } = projection;
    const [made, files] = await Promise.allSettled([
      host.makeVolume(path, { memoryBytes, group }),
      Promise.all(sources.map((source) => this.#filesOf(volume, source, defaultMode, signal))),
    ]);
    if (made.status === "rejected") throw made.reason;
    if (files.status === "fulfilled") return host.project(path, files.value.flat(), group);
    // What an earlier run of the agent wrote is still there, and still good.
    if (!(await host.isProjected(path))) throw files.reason;
    this.#shortfalls.push(this.#describe(volume, files.reason));
  }

  async #filesOf(
    volume: Volume,
    source: Projection,
    defaultMode: number,
    signal: AbortSignal,
  ): Promise<ProjectedFile[]> {
    const { pod } = this.state;
    if (source.serviceAccountToken) {
      const users = new Set(plannedContainers(pod).map((container) => userOf(pod, container)));
      const [owner] = users.size === 1 ? users : [];
      const mode = owner === undefined && pod.spec.securityContext?.fsGroup === undefined ? defaultMode : 0o600;
      const data = await this.#token(volume, source.serviceAccountToken, signal);
      return [{ path: source.serviceAccountToken.path, data, mode, owner }];
    }
    const reference = referenceIn(source.configMap, source.secret);
    if (!reference) {
      return (source.downwardAPI?.items ?? []).map((item) => ({
        path: item.path,
        data: Buffer.from(downwardValue(pod, item, this.state.surroundings())),
        mode: item.mode ?? defaultMode,
      }));
    }
    const content = await this.inputs.read(reference, signal);
    if (!content) return [];
    const chosen = (source.configMap ?? source.secret)?.items ?? [];
    const all = Object.keys({ ...content.text, ...content.binary }).map((key) => ({ key, path: key, mode: undefined }));
    return (chosen.length > 0 ? chosen : all).flatMap(({ key, path, mode = defaultMode }) => {
      const data = bytesAt(content, key);
      if (!data && !reference.optional) throw new Error(`${reference.kind} "${reference.name}" has no key ${key}`);
      return data ? [{ path, data, mode }] : [];
    });
  }

  /** Undefined if none can be had and the pod is not to wait for one. */
  async #token(
    volume: Volume,
    { path, audience, expirationSeconds = 3600 }: NonNullable<Projection["serviceAccountToken"]>,
    signal: AbortSignal,
  ): Promise<Buffer | undefined> {
    const { context, pod, record } = this.state;
    const { clock, random } = context.system;
    const key = `${volume.name}/${path}`;
    const held = this.#tokens.get(key);
    const askedAtMs = clock.uptimeMs();
    if (held && askedAtMs < held.renewAtMs) return held.data;
    try {
      if (!this.state.online) throw new Error("the API server does not answer");
      const request = { serviceAccount: pod.spec.serviceAccountName ?? "default", audience, expirationSeconds };
      const { token, lifeMs } = await context.objects.token(pod.metadata, request, signal);
      const renewAtMs = askedAtMs + Math.min(DAY_MS, 0.8 * lifeMs) - 10_000 * random();
      this.#tokens.set(key, { data: Buffer.from(token), renewAtMs });
      return Buffer.from(token);
    } catch (error) {
      const failure = new Error(`failed to fetch token: ${messageOf(error)}`);
      if (record.images.length === 0 && this.state.online) throw failure;
      this.#shortfalls.push(this.#describe(volume, failure));
      return held?.data;
    }
  }
}
