import type { Settings } from "../config/settings.ts";
import { Api } from "../kube/api.ts";
import { LeaseSchema, type Node } from "../kube/objects.ts";
import { leasePath } from "../kube/paths.ts";
import { claimCall, LeaseRenewer } from "../node/lease.ts";
import { isReady, NodeView } from "../node/node-view.ts";
import { byName, NODES } from "../node/node-watch.ts";
import type { NodeObserver } from "../node/observer.ts";
import { INSTANCE_ANNOTATION, instanceId, Registrar } from "../node/registration.ts";
import { statusPatch } from "../node/status.ts";
import { statusCall } from "../node/status-reporter.ts";
import { type Check, type Finding, raise, skip } from "../problems/checklist.ts";
import { type Problem, ProblemError } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import type { Channel } from "../transport/channel.ts";
import { formatMicroTime } from "../values/time.ts";

export interface NodeCheckParts {
  settings: Settings;
  clock: Clock;
  channel: Channel;
  observer: NodeObserver;
  write: boolean;
  cordoned: boolean;
  nowMs(): number;
  /** The problems of the agent that runs on this root folder, or `undefined` if none runs. */
  agentProblems(): Promise<Pick<Problem, "message">[] | undefined>;
}

const POLL_MS = 500;
const MAX_OBSERVE_MS = 12_000;

/** The API server validates and admits each write in full, and then stores nothing. */
function dryRun(channel: Channel): Channel {
  return {
    send: (request, signal) =>
      channel.send(request.method === "GET" ? request : { ...request, path: `${request.path}?dryRun=All` }, signal),
  };
}

/** Registration, status, Lease and watch, through the agent's own code. */
export class NodeChecks {
  readonly #api: Api;
  readonly #view: NodeView;
  readonly #would: string;
  #node: Node | undefined;
  #exists = false;

  constructor(private readonly parts: NodeCheckParts) {
    this.#api = new Api(parts.write ? parts.channel : dryRun(parts.channel), parts.clock);
    this.#view = new NodeView(this.#api, parts.settings.nodeName);
    this.#would = parts.write ? "" : " (dry run)";
  }

  checks(): Record<string, Check> {
    return {
      registration: (signal) => this.#registration(signal),
      status: (signal) => this.#status(signal),
      lease: (signal) => this.#lease(signal),
      watch: (signal) => this.#watch(signal),
    };
  }

  async #registration(signal: AbortSignal): Promise<Finding> {
    const { settings, clock, observer, nowMs, cordoned, write } = this.parts;
    const found = await this.#view.refresh(signal);
    if (found) await this.#checkNameIsFree(found, signal);
    const registrar = new Registrar({
      settings,
      clock,
      observer,
      nowMs,
      api: this.#api,
      view: this.#view,
      wasCordoned: () => cordoned,
    });
    this.#node = await registrar.ensure(signal);
    this.#exists = Boolean(found) || write;
    const state = `exists, ${isReady(found) ? "Ready" : "not Ready"}${found?.spec.unschedulable ? ", cordoned" : ""}`;
    return { detail: `Node ${settings.nodeName} ${found ? state : `created${this.#would}`}` };
  }

  /**
   * A fresh Lease may be this device's own, from just before a restart. So this waits to see whether anyone renews it.
   */
  async #checkNameIsFree({ metadata, status }: Node, signal: AbortSignal): Promise<void> {
    const { settings, observer, clock, nowMs, agentProblems } = this.parts;
    const inUse = (how: string): ProblemError =>
      new ProblemError("node-name-in-use", `another agent renews the Lease of ${settings.nodeName}: ${how}`);
    const noticed = await agentProblems();
    if (noticed?.[0]) raise(inUse("the agent here has noticed its writes").problem);
    if (noticed || metadata.annotations[INSTANCE_ANNOTATION] === instanceId(settings, observer.facts)) return;
    const readLease = async (): Promise<{ renewTime?: string | null; leaseDurationSeconds?: number }> =>
      (await this.#api.find(leasePath(settings.nodeName), LeaseSchema, signal))?.spec ?? {};
    const { renewTime, leaseDurationSeconds = 40 } = await readLease();
    const ageMs = nowMs() - Date.parse(renewTime ?? "");
    if (!(ageMs < leaseDurationSeconds * 1000)) return;
    const { machineID } = status.nodeInfo;
    if (machineID && machineID !== observer.facts.machineId)
      throw inUse(`its machine ID is ${machineID}, and this device's is ${observer.facts.machineId}`);
    const endMs =
      clock.monotonicMs() + Math.min(leaseDurationSeconds * 270 + 1000 - Math.max(0, ageMs), MAX_OBSERVE_MS);
    while (clock.monotonicMs() < endMs) {
      await sleep(clock, POLL_MS, signal);
      if ((await readLease()).renewTime !== renewTime)
        throw inUse(`it moved just now, and no agent runs on ${settings.rootDir}`);
    }
  }

  async #status(signal: AbortSignal): Promise<Finding> {
    const { settings, observer, nowMs } = this.parts;
    if (!this.#exists) return skip("the Node is not registered yet");
    const { status } = statusPatch(settings, await observer.observe(), this.#node?.status, nowMs());
    await this.#api.write(statusCall(settings.nodeName, status), signal);
    return { detail: `reported${this.#would}` };
  }

  async #lease(signal: AbortSignal): Promise<Finding> {
    const { settings, nowMs } = this.parts;
    if (this.#node && this.#exists)
      await new LeaseRenewer(settings, this.#api, this.#view, nowMs).renew(this.#node, signal);
    else {
      const exists = Boolean(await this.#api.find(leasePath(settings.nodeName), LeaseSchema, signal));
      await this.#api.write(
        claimCall(settings, this.#node?.metadata.uid || "unregistered", exists, formatMicroTime(nowMs())),
        signal,
      );
    }
    return { detail: `renewed${this.#would}` };
  }

  /** A balancer that buffers replies lets a watch open, and then delivers nothing. */
  async #watch(signal: AbortSignal): Promise<Finding> {
    const query = { watch: "1", resourceVersion: "0", fieldSelector: byName(this.parts.settings.nodeName) };
    const events = await this.#api.watch({ method: "GET", path: NODES, query }, "watch", signal);
    if (!this.#exists) return { detail: "opened" };
    if ((await events.next()).done) throw new ProblemError("server-error", "the watch on the Node ended with no event");
    return { detail: "opened, and delivered the Node" };
  }
}
