import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { Topic } from "../../system/async.ts";
import type { Cancel, Clock } from "../../system/clock.ts";
import { formatBytes } from "../../values/quantity.ts";
import type { Progress } from "./pull-monitor.ts";
import { NO_ROOM_REMEDY, type NoRoom } from "./pull-room.ts";

export interface PullReport extends Progress {
  image: string;
  state: "waiting" | "pulling" | "stalled";
}

interface Entry extends PullReport {
  callers: number;
  /** Tries in a row that have stalled. */
  stalls: number;
  lacksRoom?: boolean;
  shown: { text: string; share: number; atMs: number } | undefined;
}

/** Each new text costs a write of a pod's status. One is due after a step of `share`, or else after `longestMs`. */
const PACE = {
  usual: { share: 0.1, shortestMs: 10_000, longestMs: 300_000 },
  metered: { share: 0.25, shortestMs: 60_000, longestMs: 3_600_000 },
};
const LASTING_STALLS = 2;

/** The pulls that are under way, by the image's reference, for `limpet status`, metrics and pods' statuses. */
export class PullBoard {
  /** Published with an image whose `describe` has changed. */
  readonly changed = new Topic<string>();
  readonly #entries = new Map<string, Entry>();

  constructor(private readonly parts: { metered: boolean; clock: Clock; problems: ProblemBoard }) {}

  list(): PullReport[] {
    return [...this.#entries.values()].map(({ image, state, bytes, totalBytes }) => ({
      image,
      state,
      bytes,
      totalBytes,
    }));
  }

  /** Undefined until there is something to tell. */
  describe(image: string): string | undefined {
    return this.#entries.get(image)?.shown?.text;
  }

  /** Lists the image until every caller has left. */
  enter(image: string): Cancel {
    const fresh: Entry = { image, state: "waiting", bytes: 0, totalBytes: 0, callers: 0, stalls: 0, shown: undefined };
    const entry = this.#entries.get(image) ?? fresh;
    this.#entries.set(image, entry);
    entry.callers++;
    return () => {
      if (--entry.callers > 0) return;
      this.#entries.delete(image);
      this.parts.problems.report(`pull ${image}`, undefined);
    };
  }

  noteTurn(image: string, hasTurn: boolean): void {
    const entry = this.#entries.get(image);
    if (entry && entry.state !== "stalled") entry.state = hasTurn ? "pulling" : "waiting";
  }

  noteProgress(image: string, { bytes, totalBytes }: Progress): void {
    const entry = this.#entries.get(image);
    if (!entry || totalBytes === 0) return;
    // Each try fetches the manifest again, which is no progress.
    const recovers = entry.state === "stalled" && bytes > entry.bytes + (32 << 10);
    if (entry.state === "stalled" && !recovers) return;
    const wasProblem = entry.stalls >= LASTING_STALLS || entry.lacksRoom;
    Object.assign(entry, { bytes, totalBytes, state: "pulling", stalls: 0, lacksRoom: false });
    if (wasProblem) this.parts.problems.report(`pull ${image}`, undefined);
    const pace = PACE[this.parts.metered ? "metered" : "usual"];
    const share = bytes / totalBytes;
    const ageMs = this.parts.clock.monotonicMs() - (entry.shown?.atMs ?? -Infinity);
    const hasStepped = Math.abs(share - (entry.shown?.share ?? 0)) >= pace.share && ageMs >= pace.shortestMs;
    if (!hasStepped && ageMs < pace.longestMs && !wasProblem) return;
    const figures = `${Math.floor(100 * share)}%, ${formatBytes(bytes)} of ${formatBytes(totalBytes)}`;
    this.#show(entry, `Pulling image "${image}": ${figures}`, share);
  }

  noteStall(image: string): void {
    const entry = this.#entries.get(image);
    if (!entry) return;
    entry.state = "stalled";
    if (++entry.stalls !== LASTING_STALLS) return;
    const text = `pull of image "${image}" has stalled after ${formatBytes(entry.bytes)}, and is tried again every minute`;
    this.parts.problems.report(`pull ${image}`, problem("image-pull-failing", `the ${text}`));
    this.#show(entry, `The ${text}`, 0);
  }

  noteNoRoom(image: string, { message }: NoRoom): void {
    const entry = this.#entries.get(image);
    if (!entry) return;
    Object.assign(entry, { state: "waiting", lacksRoom: true });
    const text = `pull of image "${image}" waits: ${message}`;
    this.parts.problems.report(`pull ${image}`, problem("image-pull-failing", `the ${text}`, NO_ROOM_REMEDY));
    this.#show(entry, `The ${text}`, 0);
  }

  #show(entry: Entry, text: string, share: number): void {
    const isNew = text !== entry.shown?.text;
    entry.shown = { text, share, atMs: this.parts.clock.monotonicMs() };
    if (isNew) this.changed.publish(entry.image);
  }
}
