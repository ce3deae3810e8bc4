import * as v from "valibot";
import type { HistoryReport } from "../history/history-file.ts";
import type { Exchange } from "../http/front-end.ts";

const maybe = <T>(schema: v.GenericSchema<T>): v.GenericSchema<T | null> => v.nullable(schema);
const text = v.string();
const count = v.number();
const flag = v.boolean();

/** The body of `/status`. It is a public interface: fields are added, never renamed. Times are RFC 3339. */
export const StatusReportSchema = v.object({
  version: text,
  healthy: flag,
  ready: flag,
  uptimeSeconds: count,
  node: v.object({ name: text, registered: flag, ready: flag, cordoned: flag, addresses: v.array(text) }),
  /** The files that the agent started with, and their checksum then. */
  config: v.optional(v.object({ file: maybe(text), folder: maybe(text), checksum: count })),
  problems: v.array(v.object({ code: text, severity: text, message: text, remedy: text, since: text })),
  connection: v.object({
    connected: flag,
    server: maybe(text),
    /** Each is `in-use`, `standby` or `failed`, as it was when it was last tried. */
    endpoints: v.optional(
      v.array(v.object({ server: text, state: text, lastFailure: maybe(v.object({ at: text, message: text })) })),
      [],
    ),
    smallSegments: v.optional(flag, false),
    protocol: maybe(text),
    remoteAddress: maybe(text),
    since: maybe(text),
    roundTripMs: count,
    openSockets: count,
    reconnects: count,
    reconnectCauses: v.record(text, count),
    lastReconnect: maybe(v.object({ at: text, cause: text })),
  }),
  credential: v.object({
    valid: flag,
    source: maybe(text),
    location: maybe(text),
    subject: maybe(text),
    expiresAt: maybe(text),
    nextRenewalAt: maybe(text),
    /** The device may be switched off until then. `null` if no stored certificate limits that. */
    canStayOffUntil: maybe(text),
    rotations: count,
  }),
  heartbeat: v.object({
    intervalMs: count,
    lastRenewalAt: maybe(text),
    ageMs: maybe(count),
    renewals: count,
    failures: count,
  }),
  bytes: v.object({
    sent: count,
    received: count,
    projectedPerMonth: maybe(count),
    byPurpose: v.optional(v.record(text, count), {}),
    /** All that the device sends and receives there, not only limpet. */
    uplink: v.optional(maybe(v.object({ interface: text, projectedPerMonth: count })), null),
  }),
  pods: v.array(
    v.object({
      namespace: text,
      name: text,
      phase: text,
      ready: flag,
      restarts: count,
      /** What really runs, while a new version waits for its images. */
      message: v.optional(text),
      offline: v.object({ starts: v.optional(flag), survives: flag, reason: v.optional(text) }),
      toleratesOutageSeconds: maybe(count),
    }),
  ),
  /** Each is `waiting`, `pulling` or `stalled`. `totalBytes` is 0 while the size is not known. */
  pulls: v.optional(v.array(v.object({ image: text, state: text, bytes: count, totalBytes: count })), []),
});

export type StatusReport = v.InferOutput<typeof StatusReportSchema>;

/** Why an agent is not Ready although nothing has failed: a first attempt is still under way. */
export function awaited({ credential, connection, node }: StatusReport): string {
  if (!credential.valid) return "it is waiting for its credential";
  if (!connection.connected) return "it is connecting to the API server";
  if (!node.registered) return "it is registering the Node";
  return node.ready ? "it is renewing the Lease" : "it is waiting for the Node to be reported Ready";
}

export interface HealthCheck {
  name: string;
  failure: string | undefined;
}

/** What the health routes read. Every answer is from memory, so a route never waits on the disk or the network. */
export type StatsPage = "summary" | "cadvisor" | "probes" | "resource";

export interface HealthSource {
  liveness(): HealthCheck[];
  readiness(): HealthCheck[];
  report(): StatusReport;
  /** The report in Prometheus's text format. */
  metrics(): string;
  history(): HistoryReport;
  podList(): unknown;
  /** A page of pods' statistics. Undefined on a node with no runtime. */
  readonly stats?: ((name: StatsPage, call: Exchange) => Promise<[type: string, text: string]>) | undefined;
}
