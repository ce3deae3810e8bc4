/** The cluster's end of the tunnels to devices behind NAT. docs/gateway.md shows the whole. */

import { ConfigError } from "../../config/config-error.ts";
import { listen } from "../../http/listener.ts";
import { ProblemBoard } from "../../problems/board.ts";
import { hasCode, type Problem, problem, problemOf } from "../../problems/problem.ts";
import { sleep } from "../../system/async.ts";
import { Backoff } from "../../system/backoff.ts";
import { reasonOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { Loops } from "../../system/loops.ts";
import type { System } from "../../system/system.ts";
import { ApiServers } from "./api-servers.ts";
import { connectToCluster } from "./cluster.ts";
import { Devices } from "./devices.ts";
import { isAnotherAdvertised } from "./instance.ts";
import { LIMITS } from "./limits.ts";
import { Counts, metricsText } from "./metrics.ts";
import { NodeIndex } from "./nodes.ts";
import { type PortRange, PortTable } from "./port-table.ts";
import { GatewayServer } from "./server.ts";

export interface GatewayOptions {
  /** Without one, the pod's service account is used. */
  kubeconfig: string | undefined;
  advertiseAddress: string;
  port: number;
  range: PortRange;
}

const STANDBY_CHECK_MS = 10_000;

function ownProblem(error: unknown): Problem | undefined {
  if (!hasCode(error, "forbidden")) return error === undefined ? undefined : problemOf(error);
  return problem("forbidden", error.message, "Give the gateway the roles that `limpet gateway manifest` prints.");
}

/** Resolves once its own port is open. It runs until the signal aborts. */
export async function startGateway(
  { kubeconfig, advertiseAddress, port, range }: GatewayOptions,
  system: System,
  log: Log,
  signal: AbortSignal,
): Promise<void> {
  const { clock } = system;
  const loops = new Loops(clock, log, signal);
  const problems = new ProblemBoard(clock, log);
  const { api, namespace } = await connectToCluster({ kubeconfig, system, loops, problems, signal });
  const [counts, apiServers, index] = [new Counts(), new ApiServers(), new NodeIndex(api)];
  const table = new PortTable(api, namespace, range);
  const devices = new Devices({ clock, log, counts, apiServers, index, table, range, signal });
  const size = range.last - range.first + 1;
  let hasPorts = false;
  let isStandby = false;

  // Once it has read both, it stays ready: an API server that restarts must find it among the Service's endpoints.
  const whyNotReady = (): string | undefined => {
    if (isStandby) return `another gateway answers at ${advertiseAddress}`;
    return hasPorts && index.nodes
      ? undefined
      : (problems.list()[0]?.message ?? "it is reading the Nodes and its ports");
  };
  const server = new GatewayServer({
    advertiseAddress,
    clock,
    log,
    counts,
    index,
    devices,
    apiServers,
    whyNotReady,
    isStandby: () => isStandby,
    whyUnhealthy: () => loops.whyStuck(),
    metrics() {
      const assigned = table.assigned().length;
      const ports = { assigned, free: size - assigned };
      return metricsText(counts, { isReady: !whyNotReady(), waiting: devices.waiting, ports });
    },
  });
  const maxConnections = size + LIMITS.tunnels + LIMITS.spareConnections;
  const options = { host: "0.0.0.0", port, maxConnections, firstDeadlineMs: LIMITS.requestMs };
  await listen(options, clock, (connection) => server.accept(connection), signal).catch((error: unknown) => {
    throw new ConfigError("--port", `cannot listen on ${port}: ${reasonOf(error)}`, "Free it, or choose another.");
  });

  loops.start("nodes", (own) => index.run(system, (error) => problems.report("nodes", ownProblem(error)), own));
  // The API server's calls go to the advertised address, so no other gateway may hold a device's stream.
  loops.start("standby", async (own) => {
    for (;;) {
      const wasStandby = isStandby;
      isStandby = await isAnotherAdvertised(advertiseAddress, port);
      if (isStandby && !wasStandby) log.warn("standing by, since another gateway answers at the advertised address");
      if (isStandby) devices.disconnectAll();
      await sleep(clock, STANDBY_CHECK_MS, own);
    }
  });
  loops.start("ports", async (own) => {
    for (const backoff = new Backoff(system.random, 500, 10_000); !hasPorts; ) {
      try {
        await table.load(own);
        await devices.restore();
        hasPorts = true;
      } catch (error) {
        own.throwIfAborted();
        problems.report("ports", ownProblem(error));
        await api.backOff(backoff, error, own);
      }
    }
    problems.report("ports", undefined);
    log.info("ports restored", { namespace, assigned: table.assigned().length });
  });
}
