import { basename, join } from "node:path";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { diskRemedy } from "../../problems/disk-remedy.ts";
import { problem } from "../../problems/problem.ts";
import { onAbort, sleep, Topic, Wakeup } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Disk } from "../../system/disk.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import { LOST_END_REMEDY } from "../../values/lost-end.ts";
import { MAX_FILE_BYTES } from "../../values/yaml.ts";
import type { Host } from "../host/host.ts";
import type { Pod } from "../spec/pod.ts";
import { fullName } from "../spec/traits.ts";
import { LastGoodManifests } from "./last-good-manifests.ts";
import { parseManifest } from "./manifest.ts";

interface StaticPodsParts {
  settings: Pick<Settings, "staticPodPath" | "rootDir" | "nodeName" | "allowedUnsafeSysctls">;
  clock: Clock;
  disk: Disk;
  problems: ProblemBoard;
  host: Pick<Host, "files" | "mounts">;
}

const POLL_MS = 20_000;
/** A file that is half written may still parse, and an editor may remove one to replace it. */
const SETTLE_MS = 1000;
const MAX_MANIFESTS = 1000;

/** Each file's bytes, or why it cannot be read. */
type Snapshot = Map<string, Buffer | string>;

/** The pods in `--pod-manifest-path`. A file that stops making sense keeps the pod that it last described. */
export class StaticPods {
  readonly changed = new Topic();
  /** By file. Undefined until the folder has been read. */
  pods: Map<string, Pod> | undefined;
  /** Some file is broken, and nothing is known of the pod that it stood for. */
  hasUnknown = false;
  #reported: string[] = [];
  /** What is still to be stored as the last good manifests. */
  #unstored: Map<string, Buffer | undefined> | undefined;
  readonly #lastGood: LastGoodManifests;

  constructor(private readonly parts: StaticPodsParts) {
    this.#lastGood = new LastGoodManifests(parts.disk, parts.settings.rootDir);
  }

  /** `remembered` is what the checkpoint has, by file. */
  async run(remembered: Map<string, Pod>, signal: AbortSignal): Promise<void> {
    const { settings, clock, host, problems } = this.parts;
    const path = settings.staticPodPath;
    if (!path) return this.#apply(new Map(), remembered);
    const wakeup = new Wakeup();
    let applied: string | undefined;
    let seen: string | undefined;
    let unwatch = (): void => {};
    onAbort(signal, () => unwatch());
    for (;;) {
      // Watched anew each time, since the folder itself may have been made or replaced.
      unwatch();
      unwatch = host.files.watch(path, wakeup.ring);
      try {
        const snapshot = await this.#read(path, this.pods ?? remembered);
        const fingerprint = [...snapshot].map(([file, content]) => `${file} ${Bun.hash(content)}`).join("\n");
        problems.report("manifests", undefined);
        // With nothing remembered there is nothing that a hasty first reading could stop.
        const trusted = fingerprint === seen || (!this.pods && this.#agrees(snapshot, remembered));
        seen = fingerprint;
        if (fingerprint !== applied && !trusted) {
          await sleep(clock, SETTLE_MS, signal);
          continue;
        }
        const before = this.pods ?? remembered;
        if (fingerprint !== applied) this.#apply(await this.#withoutShortened(snapshot, before), before);
        applied = fingerprint;
        await this.#store();
      } catch (error) {
        signal.throwIfAborted();
        problems.report("manifests", problem("manifest-invalid", `cannot read ${path}: ${reasonOf(error)}`));
        if (!this.pods) {
          this.pods = remembered;
          this.hasUnknown = true;
          this.changed.publish();
        }
      }
      if (await wakeup.wait(clock, POLL_MS, signal)) await sleep(clock, 50, signal);
    }
  }

  async #read(path: string, known: Map<string, Pod>): Promise<Snapshot> {
    const { disk } = this.parts;
    const files = await disk.list(path).then(
      (names) =>
        names
          .filter((name) => !name.startsWith("."))
          .sort()
          .map((name) => join(path, name)),
      (error) => {
        // A whole folder goes when its disk is not mounted, or its name is mistyped. That is no wish to stop pods.
        if (codeOf(error) === "ENOENT" && [...known.keys()].some((file) => file !== path))
          throw new Error("it is missing, so its pods run on. To stop them, make an empty folder there");
        if (codeOf(error) === "ENOENT") return [];
        if (codeOf(error) === "ENOTDIR") return [path];
        throw error;
      },
    );
    const unmounted = files.length === 0 && known.size > 0 && (await this.parts.host.mounts.missingMount(path));
    if (unmounted) throw new Error(`its disk is not mounted at ${unmounted}, so its pods run on. Mount that disk`);
    if (files.length > MAX_MANIFESTS) throw new Error(`it has more than the limit of ${MAX_MANIFESTS} files`);
    const snapshot: Snapshot = new Map();
    for (const file of files) {
      try {
        // A pipe has no size either, and reading one would wait for ever.
        snapshot.set(
          file,
          (await this.parts.host.files.sizeOf(file)) === 0 ? "it is empty" : await disk.read(file, MAX_FILE_BYTES),
        );
      } catch (error) {
        if (codeOf(error) !== "EISDIR") snapshot.set(file, reasonOf(error));
      }
    }
    return snapshot;
  }

  #parse(file: string, content: Buffer | string | undefined): Pod | string {
    if (!Buffer.isBuffer(content)) return content ?? "it is gone";
    try {
      const { nodeName, allowedUnsafeSysctls } = this.parts.settings;
      return parseManifest(content, file, nodeName, allowedUnsafeSysctls);
    } catch (error) {
      return reasonOf(error);
    }
  }

  /** The beginning of a manifest is often a valid pod, with no command or no volumes. That is no wish for another pod. */
  async #withoutShortened(snapshot: Snapshot, before: Map<string, Pod>): Promise<Snapshot> {
    const checked = new Map(snapshot);
    for (const [file, content] of snapshot) {
      if (typeof content === "string") continue;
      const pod = this.#parse(file, content);
      if (typeof pod === "string" || pod.metadata.uid === before.get(file)?.metadata.uid) continue;
      const lost = await this.#lastGood.lostFrom(file, content);
      if (lost.length > 0) checked.set(file, `it has lost its end, at ${lost.join(", ")}. ${LOST_END_REMEDY}`);
    }
    return checked;
  }

  async #store(): Promise<void> {
    const { problems } = this.parts;
    try {
      if (this.#unstored) await this.#lastGood.keep(this.#unstored);
      this.#unstored = undefined;
      problems.report("last good manifests", undefined);
    } catch (error) {
      const message = `cannot store ${this.#lastGood.folder}: ${reasonOf(error)}`;
      problems.report("last good manifests", problem("checkpoint-unwritable", message, diskRemedy(error)));
    }
  }

  #agrees(snapshot: Snapshot, remembered: Map<string, Pod>): boolean {
    return [...remembered].every(([file, { metadata }]) => {
      const pod = this.#parse(file, snapshot.get(file));
      return typeof pod !== "string" && pod.metadata.uid === metadata.uid;
    });
  }

  #apply(snapshot: Snapshot, before: Map<string, Pod>): void {
    const { problems } = this.parts;
    const pods = new Map<string, Pod>();
    const faults = new Map<string, string>();
    const owners = new Map<string, string>();
    this.hasUnknown = false;
    // A file that already has its pod goes first, so that a stray copy of it cannot take the name.
    for (const [file, content] of [...snapshot].sort(([a], [b]) => Number(before.has(b)) - Number(before.has(a)))) {
      const parsed = this.#parse(file, content);
      if (typeof parsed === "string") faults.set(file, parsed);
      const pod = typeof parsed === "string" ? before.get(file) : parsed;
      const owner = pod && owners.get(fullName(pod));
      if (!pod) this.hasUnknown = true;
      else if (owner) faults.set(file, `${basename(owner)} has a pod of the same name. Remove or rename one`);
      else {
        pods.set(file, pod);
        owners.set(fullName(pod), file);
      }
    }
    for (const file of this.#reported) if (!faults.has(file)) problems.report(`manifest ${file}`, undefined);
    for (const [file, fault] of faults)
      problems.report(`manifest ${file}`, problem("manifest-invalid", `${file}: ${fault}`));
    this.#reported = [...faults.keys()];
    this.#unstored = new Map(
      [...snapshot].map(([file, content]) => [
        file,
        Buffer.isBuffer(content) && !faults.has(file) ? content : undefined,
      ]),
    );
    this.pods = pods;
    this.changed.publish();
  }
}
