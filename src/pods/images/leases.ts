import { GRPC, hasGrpcStatus, unlessGone } from "../../grpc/protocol.ts";
import { messageOf } from "../../system/errors.ts";
import { forEachDespiteFailures } from "../chore.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import type { Containerd } from "./containerd.ts";
import { canonicalName } from "./names.ts";

const PREFIX = "limpet-pull-";
/** containerd's words for a partial layer that does not add up to what the manifest says. */
const DAMAGED = /failed commit on ref "([^"]+)".*unexpected commit (digest|size)/;
/** And for a blob that it has on record, though a power cut lost the file. It would never fetch that one again. */
const LOST = /blob (sha\d+:[0-9a-f]+) expected at .*not found/;

function leaseOf(image: string): string {
  return PREFIX + Bun.SHA256.hash(canonicalName(image), "hex").slice(0, 32);
}

/**
 * One containerd lease for each image that is partly pulled. Its id follows from the image's name, so an agent that
 * starts afresh finds it with no file of its own. None has an expiry, since that would trust the device's clock.
 */
export class PullLeases {
  readonly #ids = new Set<string>();
  /** containerd has been asked for those of an earlier agent. */
  #isListed = false;
  /** Those that the last sweep found unwanted. A pod that replaces another has until the next one to come. */
  #unwanted = new Set<string>();

  constructor(
    private readonly client: Containerd | undefined,
    private readonly runtimeMonitor: Pick<RuntimeMonitor, "facts">,
  ) {}

  /** Undefined with another runtime. */
  get containerd(): Containerd | undefined {
    return this.runtimeMonitor.facts?.name === "containerd" ? this.client : undefined;
  }

  /** Undefined if the socket serves CRI alone. */
  async take(image: string, signal: AbortSignal): Promise<string | undefined> {
    const id = leaseOf(image);
    if (!this.containerd) return undefined;
    this.#ids.add(id);
    try {
      await this.containerd.call("createLease", { id }, signal);
    } catch (error) {
      if (hasGrpcStatus(error, GRPC.unimplemented)) return undefined;
      if (!hasGrpcStatus(error, GRPC.alreadyExists)) throw error;
    }
    return id;
  }

  /** One that cannot be deleted now is left to a sweep. */
  async release(image: string, signal: AbortSignal, isUrgent = false): Promise<void> {
    await this.#delete(leaseOf(image), isUrgent, signal).catch(() => {});
  }

  /** Frees what a partial pull has unpacked, unless another image has come to use it. The blobs stay. */
  releaseSnapshots(image: string, signal: AbortSignal): Promise<void> {
    return this.#releasePart(image, ({ type }) => type.startsWith("snapshots/"), signal);
  }

  /** What was downloaded under one name then stays for the other. */
  async shareBlobs(from: string, to: string, signal: AbortSignal): Promise<void> {
    const { containerd } = this;
    const id = await this.take(to, signal);
    if (!containerd || !id) return;
    for (const resource of (await containerd.call("listResources", { id: leaseOf(from) }, signal)).resources)
      if (!resource.type.startsWith("snapshots/")) await containerd.call("addResource", { id, resource }, signal);
  }

  /** Frees all of a partial pull but those layers, whole or not. */
  keepOnly(image: string, layers: string[], signal: AbortSignal): Promise<void> {
    return this.#releasePart(image, ({ id }) => !layers.some((digest) => id.endsWith(digest)), signal);
  }

  async #releasePart(
    image: string,
    goes: (resource: { id: string; type: string }) => boolean,
    signal: AbortSignal,
  ): Promise<void> {
    const { containerd } = this;
    const id = leaseOf(image);
    if (!containerd) return;
    for (const resource of (await containerd.call("listResources", { id }, signal)).resources)
      if (goes(resource)) await containerd.call("deleteResource", { id, resource }, signal);
    // Only a deletion can wait for containerd's collector.
    const empty = `${image}-collect`;
    await this.take(empty, signal);
    await this.release(empty, signal, true);
  }

  /** Discards the partial layer or the blob that a pull's failure shows to be damaged. Gives its name, if there was one. */
  async discardDamaged(failure: unknown, signal: AbortSignal): Promise<string | undefined> {
    const [, ref] = DAMAGED.exec(messageOf(failure)) ?? [];
    const [, digest] = LOST.exec(messageOf(failure)) ?? [];
    if (!this.containerd) return undefined;
    if (ref) await unlessGone(this.containerd.call("abortIngest", { ref }, signal));
    if (digest) await unlessGone(this.containerd.call("deleteBlob", { digest }, signal));
    return ref ?? digest;
  }

  /** Gives up the partial pulls of all images but those that `kept` gives. */
  async sweep(kept: () => string[], isUrgent: boolean, signal: AbortSignal): Promise<void> {
    if (!this.containerd) return;
    if (!this.#isListed) {
      const reply = await this.containerd.call("listLeases", {}, signal).catch((error) => {
        if (!hasGrpcStatus(error, GRPC.unimplemented)) throw error;
      });
      for (const { id } of reply?.leases ?? []) if (id.startsWith(PREFIX)) this.#ids.add(id);
      this.#isListed = true;
    }
    const isKept = (id: string): boolean => kept().some((image) => leaseOf(image) === id);
    const before = this.#unwanted;
    this.#unwanted = new Set([...this.#ids].filter((id) => !isKept(id)));
    await forEachDespiteFailures(isUrgent ? this.#unwanted : this.#unwanted.intersection(before), async (id) => {
      if (!isKept(id)) await this.#delete(id, true, signal);
    });
  }

  /** With `sync`, the space is free once it returns. */
  async #delete(id: string, sync: boolean, signal: AbortSignal): Promise<void> {
    if (!this.containerd) return;
    await unlessGone(this.containerd.call("deleteLease", { id, sync }, signal));
    this.#ids.delete(id);
  }
}
