/** Asks the runtime what it has of one pod. The runtime is the only record of what runs. */

import { failedBeforeProgram } from "../../cri/client.ts";
import type { ReplyOf, Runtime } from "../../cri/runtime.ts";
import { unlessGone } from "../../grpc/protocol.ts";
import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import type { Host } from "../host/host.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { Observed, Run, Sandbox } from "../plan/runtime-state.ts";
import { LOST_EXIT_CODE, LOST_REASON, neverRan } from "../plan/runtime-state.ts";
import type { Start } from "../plan/steps.ts";
import { ANNOTATION } from "../spec/annotations.ts";
import { startFailure } from "../spec/environment.ts";
import { allStatuses, type ContainerStatus, type PodStatus } from "../spec/pod-status.ts";
import { enforcedLimit } from "../spec/resources.ts";
import { signalName } from "../spec/stop-signal.ts";
import { allContainers, containerNamed, POD_UID_LABEL } from "../spec/traits.ts";
import { kubeletsFiles } from "../takeover/containers.ts";

interface ObserverParts {
  clock: Clock;
  runtime: Runtime;
  host: Pick<Host, "files">;
}

/** The runtime is asked this often though it has told of no change, in case one was missed. */
export const RESYNC_MS = 600_000;
const START_ERROR_EXIT_CODE = 128;
const SIGKILLED = 137;
/** The runtime may hear of an OOM kill this long after the exit that it caused. */
const OOM_NEWS_MS = 200;
const MAX_MESSAGE_BYTES = 4096;
const MAX_POD_MESSAGE_BYTES = 12 << 10;
const LOG_TAIL = { lines: 80, characters: 2048 };
const LOST = {
  state: "exited",
  exitCode: LOST_EXIT_CODE,
  reason: LOST_REASON,
  message: "The container could not be located",
} as const;

/** What a run has by default if the runtime no longer knows it. */
const FORGOTTEN = {
  ...LOST,
  sandboxId: "",
  imageRef: "",
  startedAtMs: 0,
  sinceMs: 0,
  specImage: undefined,
  crashes: 0,
  graceSeconds: undefined,
  logPath: "",
  lost: true,
  interrupted: false,
};

function mayBeOom({ exitCode, reason }: Run): boolean {
  return exitCode === SIGKILLED && reason !== "OOMKilled";
}

/** The text in the end of a log, whose lines are `TIME STREAM F|P TEXT`. */
function logText(tail: string): string {
  const entries = [...tail.matchAll(/^\d{4}-\S+ std(?:out|err) ([FP]) (.*)$/gm)].slice(-LOG_TAIL.lines);
  return entries
    .map(([, tag, text]) => (tag === "F" ? `${text}\n` : text))
    .join("")
    .slice(-LOG_TAIL.characters);
}

async function terminationMessage({ host }: ObserverParts, handle: PodHandle, run: Run): Promise<string> {
  const maxBytes = Math.min(MAX_MESSAGE_BYTES, Math.floor(MAX_POD_MESSAGE_BYTES / allContainers(handle.pod).length));
  const file = run.kubelet?.terminationFile ?? handle.layout.terminationFile(run.name, run.attempt);
  const written = await host.files.readTail(file, maxBytes);
  const fallBack = containerNamed(handle.pod, run.name)?.terminationMessagePolicy === "FallbackToLogsOnError";
  if (written || !fallBack || run.exitCode === 0) return written;
  return logText(await host.files.readTail(run.logPath, 32 << 10)).slice(-maxBytes);
}

async function runFrom(
  parts: ObserverParts,
  handle: PodHandle,
  isAnswered: (runId: string) => boolean,
  sandboxId: string,
  status: ReplyOf<"ContainerStatus">["status"],
): Promise<Run> {
  const { clock } = parts;
  const { id, metadata, annotations, exitCode, reason, message, imageRef, logPath } = status;
  const [startedAtMs, finishedAtMs] = [status.startedAt / 1e6, status.finishedAt / 1e6];
  const agoMs = Math.max(0, clock.wallMs() - (status.state === "exited" ? finishedAtMs : startedAtMs));
  const run: Run = {
    ...metadata,
    id,
    sandboxId,
    state: status.state,
    startedAtMs,
    finishedAtMs,
    deviceBootMs: clock.wallMs() - clock.uptimeMs(),
    exitCode,
    reason,
    message,
    imageRef,
    logPath,
    image: status.image.image,
    sinceMs: clock.monotonicMs() - agoMs,
    specImage: annotations[ANNOTATION.image],
    kubelet: kubeletsFiles(handle.pod.metadata.uid, status),
    devices: annotations[ANNOTATION.devices],
    user: status.user.linux,
    stopSignal: signalName(status.stopSignal),
    recursiveMounts: status.mounts.filter((it) => it.recursiveReadOnly).map((it) => it.containerPath),
    crashes: Number(annotations[ANNOTATION.crashes]) || 0,
    graceSeconds: /^\d+$/.test(annotations[ANNOTATION.grace] ?? "") ? Number(annotations[ANNOTATION.grace]) : undefined,
    lost: false,
    interrupted: false,
  };
  if (run.state !== "exited") return run;
  const container = containerNamed(handle.pod, run.name);
  // A start that this agent saw fail, or that failed the last time too, is the container's own fault.
  const interrupted = failedBeforeProgram(status) && run.crashes === 0 && !isAnswered(id);
  if (container && reason === "StartError") return { ...run, interrupted, message: startFailure(container, message) };
  const own = await terminationMessage(parts, handle, run).catch(() => "");
  return { ...run, message: [message, own].filter(Boolean).join(": ") };
}

/** What a status says of a run that the runtime has forgotten. */
function recalled({ name, containerID, restartCount, state, lastState, image, imageID }: ContainerStatus): Run[] {
  if (!containerID) return [];
  const ended = state.terminated ?? (state.waiting && lastState.terminated);
  const ms = (time: string | null | undefined): number => Date.parse(time ?? "") || 0;
  const run: Run = {
    ...FORGOTTEN,
    id: containerID.replace(/^.*:\/\//, ""),
    name,
    attempt: restartCount,
    image,
    imageRef: imageID,
    startedAtMs: ms((ended ?? state.running)?.startedAt),
    finishedAtMs: ms(ended?.finishedAt),
  };
  return [ended ? { ...run, exitCode: ended.exitCode, reason: ended.reason ?? "", message: ended.message ?? "" } : run];
}

/** A container's last run is never forgotten, or one that had finished would run again. */
function withLost({ observed, pod }: PodHandle, found: Run[], deleted: Run[]): Run[] {
  const runs = [...found];
  const supersedes = (run: Run, other: Run): boolean => run.name === other.name && run.attempt >= other.attempt;
  for (const run of [...deleted, ...observed.runs]) {
    if (neverRan(run) || runs.some((each) => supersedes(each, run) && !neverRan(each))) continue;
    runs.push({ ...run, ...(run.state === "exited" ? {} : LOST), lost: true });
  }
  for (const status of allStatuses(pod.status)) {
    if (!runs.some(({ name }) => name === status.name)) runs.push(...recalled(status));
  }
  return runs.sort((a, b) => b.attempt - a.attempt);
}

/** `isAnswered` says whether the outcome of the call to start a run is known to have reached an agent. */
async function askRuntime(
  parts: ObserverParts,
  handle: PodHandle,
  isAnswered: (runId: string) => boolean,
  signal: AbortSignal,
): Promise<Observed> {
  const { runtime } = parts;
  const filter = { labels: { [POD_UID_LABEL]: handle.pod.metadata.uid } };
  const [{ sandboxes }, { containers }] = await Promise.all([
    runtime.call("ListPodSandbox", { filter }, signal),
    runtime.call("ListContainers", { filter }, signal),
  ]);
  const sandboxesNow = sandboxes.map(async ({ id, metadata, state: readiness }): Promise<Sandbox> => {
    const ready = readiness === "ready";
    const held = handle.observed.sandboxes.find((each) => each.id === id && each.ready === ready);
    if (held || !ready) return held ?? { id, attempt: metadata.attempt, ready, ips: [] };
    const { network } = (await runtime.call("PodSandboxStatus", { id }, signal)).status;
    const ips = [network, ...network.additionalIps].map(({ ip }) => ip).filter(Boolean);
    return { id, attempt: metadata.attempt, ready, ips };
  });
  const runsNow = containers.map(async ({ id, sandboxId, state: now }): Promise<Run[]> => {
    const held = handle.observed.runs.find((run) => run.id === id && run.state === now && !run.lost);
    if (held && !(mayBeOom(held) && parts.clock.monotonicMs() - held.sinceMs < 5000)) return [held];
    const ask = async (): Promise<Run | undefined> => {
      const reply = await unlessGone(runtime.call("ContainerStatus", { id }, signal));
      return reply && runFrom(parts, handle, isAnswered, sandboxId, reply.status);
    };
    const run = await ask();
    // A final status cannot be corrected, so where an OOM kill is likely the news of it is waited for.
    const container = run && mayBeOom(run) && containerNamed(handle.pod, run.name);
    const waitMs =
      container && enforcedLimit(handle.pod, container, "memory") > 0
        ? run.sinceMs + OOM_NEWS_MS - parts.clock.monotonicMs()
        : 0;
    const settled = waitMs > 0 ? await sleep(parts.clock, waitMs, signal).then(ask) : run;
    return settled ? [settled] : [];
  });
  const [allSandboxes, runs] = await Promise.all([Promise.all(sandboxesNow), Promise.all(runsNow)]);
  return { sandboxes: allSandboxes.sort((a, b) => b.attempt - a.attempt), runs: runs.flat() };
}

/** What the executor knows of a start, and the runtime does not show. */
export interface StartOutcomes {
  /** The runs that this agent made and asked to start, unless the answer was lost. */
  readonly answered: Set<string>;
  /** For a start that failed, and whose container the runtime then deleted. */
  noteDeleted(id: string, start: Start, message: string): void;
}

/** Asks the runtime about one pod, and knows whether the last answer still holds. */
export class Observer implements StartOutcomes {
  readonly answered = new Set<string>();
  #deleted: Run[] = [];
  #askedAtMs = -Infinity;

  constructor(
    private readonly parts: ObserverParts,
    private readonly handle: PodHandle,
  ) {}

  /** The runtime has been asked since anything of the pod last changed. */
  get isFresh(): boolean {
    return this.handle.hasBeenObserved && this.parts.clock.monotonicMs() - this.#askedAtMs < RESYNC_MS;
  }

  invalidate(): void {
    this.#askedAtMs = -Infinity;
  }

  noteDeleted(id: string, { container, sandbox, attempt, crashes }: Start, message: string): void {
    const { clock } = this.parts;
    this.answered.delete(id);
    this.#deleted.push({
      ...FORGOTTEN,
      id,
      name: container.name,
      attempt,
      sandboxId: sandbox.id,
      image: container.image,
      specImage: container.image,
      finishedAtMs: clock.wallMs(),
      deviceBootMs: clock.wallMs() - clock.uptimeMs(),
      sinceMs: clock.monotonicMs(),
      exitCode: START_ERROR_EXIT_CODE,
      reason: "StartError",
      message,
      crashes,
    });
  }

  /** `reported` is the status that the API server holds. */
  async observe(reported: PodStatus, signal: AbortSignal): Promise<Observed> {
    const { parts, handle } = this;
    this.#askedAtMs = parts.clock.monotonicMs();
    const shown = [handle.pod.status, reported].flatMap(allStatuses);
    const isAnswered = (id: string): boolean =>
      this.answered.has(id) || shown.some(({ containerID }) => containerID?.endsWith(`://${id}`));
    const deleted = [...this.#deleted];
    const { sandboxes, runs } = await askRuntime(parts, handle, isAnswered, signal);
    this.#deleted = this.#deleted.slice(deleted.length);
    return { sandboxes, runs: withLost(handle, runs, deleted) };
  }
}
