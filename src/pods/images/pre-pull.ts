/** Fetches the images that the Node's annotation lists, for workloads that are yet to come. */
import type { Reachability } from "../../kube/reachability.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ResourceMonitor } from "../../node/resource-monitor.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { onAbort, scoped, Wakeup } from "../../system/async.ts";
import { Backoff, type Random } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { quote } from "../../values/invalid.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { type ImageName, parseImageName } from "../spec/image-name.ts";
import type { Download, Downloads } from "./downloads.ts";
import type { ImageFile } from "./image-file.ts";
import type { NodeLogins } from "./node-logins.ts";
import type { Login } from "./pull-records.ts";
import { NO_ROOM_REMEDY, NoRoom } from "./pull-room.ts";

export const PRE_PULL = "limpet/pre-pull";

interface PrePullParts {
  clock: Clock;
  random: Random;
  log: Log;
  problems: ProblemBoard;
  view: Pick<NodeView, "node" | "changed">;
  reachability: Reachability;
  resources: Pick<ResourceMonitor, "pressure" | "pressureChanged">;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
  imageFile: ImageFile;
  downloads: Downloads;
  nodeLogins: NodeLogins;
  /** The logins in the Secrets of the pods that are on the node. */
  podLogins(name: ImageName, signal: AbortSignal): Promise<Login[]>;
}

const MAX_IMAGES = 100;
/** How soon an image is fetched again that someone has removed. */
const RECHECK_MS = 600_000;
const RUNTIME_MS = 2000;

/** Names are parted by commas or white space, as a YAML block has them. */
export function parsePrePull(annotation: string): { images: string[]; fault: string | undefined } {
  const names = [...new Set(annotation.split(/[\s,]+/).filter(Boolean))];
  const read = names.slice(0, MAX_IMAGES);
  const invalid = read.find((name) => !parseImageName(name));
  const tooMany =
    names.length > MAX_IMAGES ? `it lists over ${MAX_IMAGES} images, and the rest are left out` : undefined;
  return {
    images: read.flatMap((name) => parseImageName(name)?.reference ?? []),
    fault: invalid ? `${quote(invalid)} is not an image's name` : tooMany,
  };
}

export class PrePuller {
  readonly #wakeup = new Wakeup();
  readonly #turns = new Map<string, { atMs: number; backoff: Backoff }>();
  #annotation: string | undefined;

  constructor(private readonly parts: PrePullParts) {}

  async run(signal: AbortSignal): Promise<never> {
    const { clock, view, reachability, resources, runtimeMonitor, imageFile } = this.parts;
    const retryNow = (): void => {
      for (const turn of this.#turns.values()) turn.atMs = 0;
      this.#wakeup.ring();
    };
    view.changed.subscribe(() => this.#read());
    for (const topic of [reachability.changed, resources.pressureChanged]) topic.subscribe(retryNow);
    this.#read();
    for (;;) {
      await imageFile.save();
      const isUp = runtimeMonitor.state.kind === "up";
      for (const [image, turn] of isUp ? this.#turns : []) {
        if (turn.atMs > clock.monotonicMs()) continue;
        const isThere = await this.#fetch(image, turn.backoff.failures > 0, signal);
        if (isThere) turn.backoff.reset();
        turn.atMs = clock.monotonicMs() + (isThere ? RECHECK_MS : turn.backoff.nextMs());
      }
      const dueMs = Math.min(...this.#turns.values().map(({ atMs }) => atMs)) - clock.monotonicMs();
      await this.#wakeup.wait(clock, Math.ceil(Math.max(dueMs, isUp ? 0 : RUNTIME_MS)), signal);
    }
  }

  /** A Node that is not in view leaves the stored list as it is. */
  #read(): void {
    const { view, random, problems, imageFile } = this.parts;
    const annotation = view.node && (view.node.metadata.annotations[PRE_PULL] ?? "");
    if (annotation === undefined || annotation === this.#annotation) return;
    this.#annotation = annotation;
    const { images, fault } = parsePrePull(annotation);
    const message = `cannot use all of the Node's annotation ${PRE_PULL}: ${fault}`;
    problems.report(PRE_PULL, fault ? problem("image-pull-failing", message, "Correct the annotation.") : undefined);
    imageFile.state.prePull = images;
    for (const image of this.#turns.keys()) {
      if (images.includes(image)) continue;
      this.#turns.delete(image);
      problems.report(`${PRE_PULL} ${image}`, undefined);
    }
    for (const image of images.filter((each) => !this.#turns.has(each)))
      this.#turns.set(image, { atMs: 0, backoff: new Backoff(random, 10_000, 300_000, 3_600_000) });
    this.#wakeup.ring();
  }

  /** Says whether the image is on the device. */
  async #fetch(image: string, hasFailed: boolean, signal: AbortSignal): Promise<boolean> {
    const { log, problems, view, resources, downloads } = this.parts;
    const name = parseImageName(image);
    try {
      await scoped(signal, async (scope, abort) => {
        if (!name || (await downloads.find(image, scope))) return;
        const check = (): void => {
          if (!this.#turns.has(image)) abort(new Error("it is no longer listed"));
          if (resources.pressure.disk) abort(new Error("the disk is short of space"));
        };
        for (const topic of [view.changed, resources.pressureChanged]) onAbort(scope, topic.subscribe(check));
        check();
        await downloads.pull(this.#downloadOf(name), scope);
        log.info("pre-pulled an image", { image });
      });
      problems.report(`${PRE_PULL} ${image}`, undefined);
      return true;
    } catch (error) {
      signal.throwIfAborted();
      const remedy = error instanceof NoRoom ? NO_ROOM_REMEDY : undefined;
      const found = problem("image-pull-failing", `cannot pre-pull ${image}: ${messageOf(error)}`, remedy);
      if (hasFailed && this.#turns.has(image)) problems.report(`${PRE_PULL} ${image}`, found);
      return false;
    }
  }

  /** The node's own rights go first, so that an image which needs no Secret is not recorded as private. */
  #downloadOf(name: ImageName): Download {
    const { nodeLogins, podLogins } = this.parts;
    return {
      name,
      urgency: "background",
      accepts: () => true,
      async logins(signal) {
        const own = (await nodeLogins.for(name, signal)).map((auth) => ({ auth }));
        return [...(own.length > 0 ? own : [{ auth: undefined }]), ...(await podLogins(name, signal))];
      },
    };
  }
}
