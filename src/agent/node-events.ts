import type { Client } from "../identity/client.ts";
import type { EventSink } from "../kube/events.ts";
import type { Registrar } from "../node/registration.ts";
import { TokenBucket } from "../system/backoff.ts";
import type { Clock } from "../system/clock.ts";
import type { Log } from "../system/log.ts";
import type { MachineFacts } from "../system/machine.ts";
import type { ReconnectCause } from "../transport/link.ts";
import { formatTime } from "../values/time.ts";

export const RECONNECT_CAUSES: Record<ReconnectCause, string> = {
  unresponsive: "the connection stopped answering",
  "renewals-failing": "renewals kept failing on it",
  closed: "the connection was closed",
  goaway: "the server asked for a new connection",
  "credential-changed": "the credential or CA changed",
};

/** Tells the log and `kubectl describe node` of registrations, reboots, reconnects and rotations. */
export function recordNodeEvents(
  nodeName: string,
  { credentials, link }: Client,
  registrar: Registrar,
  facts: MachineFacts,
  events: EventSink,
  log: Log,
  clock: Clock,
): void {
  // kubectl finds a node's own Events by this convention, whatever UID the Node has.
  const subject = { kind: "Node", name: nodeName, uid: nodeName } as const;

  registrar.registered.subscribe(({ node, how }) => {
    log.info(how === "created" ? "registered the Node" : "adopted the Node", {
      node: nodeName,
      cordoned: node.spec.unschedulable,
    });
    const { bootID } = node.status.nodeInfo;
    if (how === "adopted" && bootID && bootID !== facts.bootId) {
      events.record(subject, "Warning", "Rebooted", `Node ${nodeName} has been rebooted, boot id: ${facts.bootId}`);
    }
  });
  // A flapping link reconnects all day. `/status` and the Event count every time; the log need not.
  const warnings = new TokenBucket(10, 60_000);
  link.reconnected.subscribe((cause) => {
    const routine = cause === "goaway" || cause === "credential-changed";
    log[routine || !warnings.take(clock.monotonicMs()) ? "debug" : "warn"]("reconnected to the API server", { cause });
    if (!routine)
      events.record(subject, "Warning", "Reconnected", `Reconnected to the API server: ${RECONNECT_CAUSES[cause]}`);
  });
  credentials.rotated.subscribe(({ source, subject: user, expiresMs }) => {
    log.info("credential rotated", { source, subject: user, expires: expiresMs && formatTime(expiresMs) });
    events.record(subject, "Normal", "CredentialRotated", `Switched to a new credential (source: ${source})`);
  });
}
