/** What goes into the device's history. Whatever is recorded as an Event reaches the cluster too. */
import type { Settings } from "../config/settings.ts";
import type { History } from "../history/history.ts";
import type { EventRecorder, EventSink, EventSubject } from "../kube/events.ts";
import type { Heartbeat } from "../node/heartbeat.ts";
import type { ProblemBoard } from "../problems/board.ts";
import type { Clock } from "../system/clock.ts";
import { VERSION } from "../system/version.ts";
import { formatDuration } from "../values/duration.ts";
import type { LastRun } from "./history-store.ts";

/** The history has these under other reasons, with more to say. */
const TOLD_OTHERWISE = ["Rebooted", "InvalidConfig", "ChangeUndone"];

const nodeSubject = (name: string): EventSubject => ({ kind: "Node", name, uid: name });

/** All of the Node's Events, and of a pod's those that warn. */
export function rememberEvents(history: History, events: EventRecorder): void {
  events.recorded.subscribe(({ subject: { kind, namespace, name }, type, reason, message }) => {
    if (TOLD_OTHERWISE.includes(reason) || (kind === "Pod" && type === "Normal")) return;
    history.add([kind, namespace, name].filter(Boolean).join("/"), type, reason, message);
  });
}

export function rememberStart(history: History, events: EventSink, nodeName: string, lastRun: LastRun): void {
  const [node, object] = [nodeSubject(nodeName), `Node/${nodeName}`];
  if (lastRun.state === "unreadable")
    history.add(object, "Warning", "HistoryLost", `The earlier history cannot be read: ${lastRun.why}`);
  if (lastRun.state === "found") {
    const { isSameBoot } = lastRun;
    const { version, hasStopped } = lastRun.stored.agent;
    if (!hasStopped && isSameBoot) events.record(node, "Warning", "AgentCrashed", "limpet crashed, hung or was killed");
    if (!hasStopped && !isSameBoot)
      events.record(node, "Warning", "PowerLost", "The device went down with no shutdown: a power cut or a reset");
    if (!isSameBoot) history.add(object, "Normal", "Booted", "The device booted");
    if (version !== VERSION) {
      const reason = Bun.semver.order(VERSION, version) < 0 ? "Downgraded" : "Upgraded";
      events.record(node, "Normal", reason, `limpet went from ${version} to ${VERSION}`);
    }
  }
  history.add(object, "Normal", "AgentStarted", `limpet ${VERSION} started`);
}

/** A problem's reason is its code. */
export function rememberProblems(history: History, problems: ProblemBoard, nodeName: string): void {
  const object = `Node/${nodeName}`;
  const standing = new Set<string>();
  problems.changed.subscribe(() => {
    const listed = problems.list();
    for (const code of standing) {
      if (listed.some((it) => it.code === code)) continue;
      standing.delete(code);
      history.add(object, "Normal", "ProblemGone", code);
    }
    for (const { code, message } of listed) {
      if (!standing.has(code)) history.add(object, "Warning", code, message);
      standing.add(code);
    }
  });
}

/** An outage begins with a failed heartbeat, counts once a second one is missed, and ends with a renewal. */
export function rememberOutages(
  history: History,
  events: EventSink,
  heartbeat: Heartbeat,
  { nodeName, heartbeatMs }: Pick<Settings, "nodeName" | "heartbeatMs">,
  clock: Clock,
): void {
  const { dates } = history;
  const startedMs = clock.monotonicMs();
  heartbeat.failed.subscribe(({ code, message }) => {
    const silentMs = clock.monotonicMs() - (heartbeat.lastRenewalMs ?? startedMs);
    // A device that has not joined has no cluster to be cut off from.
    if (history.outage || silentMs < 2 * heartbeatMs || code === "credential-missing") return;
    const now = dates.stamp();
    history.outage = { since: { boot: now.boot, uptimeMs: now.uptimeMs - silentMs }, cause: `${code}: ${message}` };
    history.add(`Node/${nodeName}`, "Warning", "OutageBegan", `Cut off from the cluster by ${history.outage.cause}`);
  });
  heartbeat.renewed.subscribe(() => {
    const { outage } = history;
    if (!outage) return;
    history.outage = undefined;
    const lasted = formatDuration(dates.dateMs(dates.stamp()) - dates.dateMs(outage.since));
    const message = `Back after an outage of ${lasted}, which began with ${outage.cause}`;
    events.record(nodeSubject(nodeName), "Warning", "OutageEnded", message);
  });
}
