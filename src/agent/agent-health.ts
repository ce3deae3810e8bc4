import type { Settings } from "../config/settings.ts";
import { renderMetrics } from "../health/metrics.ts";
import type { HealthCheck, HealthSource, StatusReport } from "../health/status-report.ts";
import type { History } from "../history/history.ts";
import type { HistoryReport } from "../history/history-file.ts";
import type { NodeClient } from "../identity/node-client.ts";
import type { DataUse } from "../kube/data-use.ts";
import { isReady } from "../node/node-view.ts";
import type { NodeObserver } from "../node/observer.ts";
import type { ActiveProblem, ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import type { Loops } from "../system/loops.ts";
import { VERSION } from "../system/version.ts";
import type { Network } from "../transport/network.ts";
import { formatDuration } from "../values/duration.ts";
import { formatTime } from "../values/time.ts";
import { formatServer } from "../values/url.ts";
import type { Services } from "./feature.ts";
import { MonthlyProjection } from "./monthly-projection.ts";
import { RECONNECT_CAUSES } from "./node-events.ts";
import type { NodeLoops } from "./node-loops.ts";
import type { UplinkUse } from "./uplink-use.ts";

export interface HealthParts {
  settings: Settings;
  clock: Clock;
  network: Network;
  dataUse: DataUse;
  loops: Loops;
  problems: ProblemBoard;
  client: NodeClient;
  observer: NodeObserver;
  node: NodeLoops;
  services: Services;
  history: History;
  uplink: UplinkUse;
}

/** The Lease counts as stale this long after a renewal was due, or when it runs out if that is sooner. */
const LEASE_SLACK_MS = 30_000;

/** The uplink's counters are read at each of the first few heartbeats, and then this often. */
const UPLINK_SAMPLES = { atFirst: 8, everyMs: 60_000 };

const timeOrNull = (ms: number | undefined): string | null => (ms === undefined ? null : formatTime(ms));

/** Turns the agent's state into the answers of the health routes. */
export class AgentHealth implements HealthSource {
  readonly #startedMs: number;
  readonly #reconnects = new Map(Object.keys(RECONNECT_CAUSES).map((cause) => [cause, 0]));
  #lastReconnect: { atMs: number; cause: string } | undefined;
  #rotations = 0;
  readonly #projection = new MonthlyProjection();

  constructor(private readonly parts: HealthParts) {
    const { clock, client, node, network } = parts;
    this.#startedMs = clock.monotonicMs();
    client.credentials.rotated.subscribe(() => this.#rotations++);
    client.link.reconnected.subscribe((cause) => {
      this.#reconnects.set(cause, (this.#reconnects.get(cause) ?? 0) + 1);
      this.#lastReconnect = { atMs: clock.monotonicMs(), cause };
    });
    let sampledMs = Number.NEGATIVE_INFINITY;
    node.heartbeat.renewed.subscribe(() => {
      const nowMs = clock.monotonicMs();
      const { sentBytes, receivedBytes } = network.traffic();
      this.#projection.add({ atMs: nowMs, bytes: sentBytes + receivedBytes });
      const isDue = node.heartbeat.renewals <= UPLINK_SAMPLES.atFirst || nowMs - sampledMs >= UPLINK_SAMPLES.everyMs;
      if (!isDue) return;
      sampledMs = nowMs;
      void parts.uplink.sample(nowMs);
    });
  }

  liveness(): HealthCheck[] {
    return [
      { name: "ping", failure: undefined },
      { name: "syncloop", failure: this.parts.loops.whyStuck() },
    ];
  }

  readiness(): HealthCheck[] {
    const { settings, client, node, problems } = this.parts;
    const { credentials } = client;
    const cause = problems.list().find(({ severity }) => severity === "error");
    const check = (name: string, passes: boolean, what: string): HealthCheck => ({
      name,
      failure: passes ? undefined : `${what}${cause ? ` (${cause.code}: ${cause.message})` : ""}`,
    });
    const ageMs = this.#ageMs();
    const freshMs = Math.min(4 * settings.heartbeatMs, settings.heartbeatMs + LEASE_SLACK_MS);
    const leaseState = ageMs === null ? "has not been renewed yet" : `was last renewed ${formatDuration(ageMs)} ago`;
    return [
      check("credential", credentials.isValid, "there is no valid credential"),
      check("node", node.view.node !== undefined, "the Node is not in view"),
      check("node-ready", isReady(node.view.node), "the Node is not Ready"),
      check("lease", ageMs !== null && ageMs < freshMs, `the Lease ${leaseState}`),
    ];
  }

  report(): StatusReport {
    const { settings, clock, node, observer, services } = this.parts;
    const { heartbeat, view } = node;
    const passes = (checks: HealthCheck[]): boolean => checks.every(({ failure }) => !failure);
    return {
      version: VERSION,
      healthy: passes(this.liveness()),
      ready: passes(this.readiness()),
      uptimeSeconds: Math.floor((clock.monotonicMs() - this.#startedMs) / 1000),
      node: {
        name: settings.nodeName,
        registered: view.node !== undefined,
        ready: isReady(view.node),
        cordoned: view.node?.spec.unschedulable ?? false,
        addresses: observer.nodeIps(),
      },
      config: {
        file: settings.configFile ?? null,
        folder: settings.configFolder ?? null,
        checksum: settings.configChecksum,
      },
      problems: this.#problems().map(({ sinceMonotonicMs, ...rest }) => ({
        ...rest,
        since: this.#dateOf(sinceMonotonicMs),
      })),
      connection: this.#connection(),
      credential: this.#credential(),
      heartbeat: {
        intervalMs: settings.heartbeatMs,
        lastRenewalAt: heartbeat.lastRenewalMs === undefined ? null : this.#dateOf(heartbeat.lastRenewalMs),
        ageMs: this.#ageMs(),
        renewals: heartbeat.renewals,
        failures: heartbeat.failures,
      },
      bytes: this.#bytes(),
      pods: services.pods?.summaries() ?? [],
      pulls: services.pods?.pulls() ?? [],
    };
  }

  metrics(): string {
    return renderMetrics(this.report(), process.memoryUsage.rss());
  }

  get stats(): HealthSource["stats"] {
    return this.parts.services.stats;
  }

  history(): HistoryReport {
    return this.parts.history.report();
  }

  podList(): unknown {
    return this.parts.services.pods?.podList() ?? { kind: "PodList", apiVersion: "v1", metadata: {}, items: [] };
  }

  /** The board hears of a stuck loop only at its next check, and an unhealthy agent must show why at once. */
  #problems(): ActiveProblem[] {
    const { problems, loops, clock } = this.parts;
    const [listed, why] = [problems.list(), loops.whyStuck()];
    if (!why || listed.some(({ code }) => code === "loop-stuck")) return listed;
    return [{ ...problem("loop-stuck", why), sinceMonotonicMs: clock.monotonicMs() }, ...listed];
  }

  #connection(): StatusReport["connection"] {
    const { client, network, node } = this.parts;
    const session = client.link.current;
    const first = client.credentials.available.kubeconfig?.endpoint.server;
    const server = session?.server ?? first;
    const last = this.#lastReconnect;
    return {
      connected: session !== undefined,
      server: server ? formatServer(server) : null,
      endpoints: (first ? client.link.endpoints.servers(first) : []).map((each) => this.#endpoint(each)),
      smallSegments: session?.connection.hasSmallSegments ?? false,
      protocol: session?.connection.protocol ?? null,
      remoteAddress: session?.connection.remoteAddress ?? null,
      since: session ? this.#dateOf(session.openedMs) : null,
      roundTripMs: Math.round(node.failover.roundTripMs),
      openSockets: network.traffic().openSockets,
      reconnects: [...this.#reconnects.values()].reduce((sum, count) => sum + count, 0),
      reconnectCauses: Object.fromEntries(this.#reconnects),
      lastReconnect: last ? { at: this.#dateOf(last.atMs), cause: last.cause } : null,
    };
  }

  #endpoint(server: URL): StatusReport["connection"]["endpoints"][number] {
    const { current, endpoints } = this.parts.client.link;
    const isInUse = current?.server.href === server.href;
    const failure = isInUse ? undefined : endpoints.failureOf(server);
    return {
      server: formatServer(server),
      state: isInUse ? "in-use" : failure ? "failed" : "standby",
      lastFailure: failure ? { at: this.#dateOf(failure.atMs), message: failure.message } : null,
    };
  }

  #credential(): StatusReport["credential"] {
    const { client } = this.parts;
    const { active, available, isValid } = client.credentials;
    const credential = active?.credential ?? available.credentials[0];
    return {
      valid: isValid,
      source: credential?.source ?? null,
      location: credential?.location ?? null,
      subject: credential?.subject ?? null,
      expiresAt: timeOrNull(credential?.expiresMs),
      nextRenewalAt: timeOrNull(active && client.sources.nextRenewalMs(active.credential)),
      canStayOffUntil: timeOrNull(credential?.source === "exec" ? undefined : credential?.expiresMs),
      rotations: this.#rotations,
    };
  }

  #bytes(): StatusReport["bytes"] {
    const { sentBytes: sent, receivedBytes: received } = this.parts.network.traffic();
    const now = { atMs: this.parts.clock.monotonicMs(), bytes: sent + received };
    const projectedPerMonth = this.#projection.bytesPerMonth(now);
    const uplink = this.parts.uplink.projection();
    return { sent, received, projectedPerMonth, byPurpose: this.parts.dataUse.bytes(), uplink };
  }

  #ageMs(): number | null {
    const { lastRenewalMs } = this.parts.node.heartbeat;
    return lastRenewalMs === undefined ? null : Math.round(this.parts.clock.monotonicMs() - lastRenewalMs);
  }

  #dateOf(monotonicMs: number): string {
    return formatTime(this.parts.client.time.nowMs() - (this.parts.clock.monotonicMs() - monotonicMs));
  }
}
