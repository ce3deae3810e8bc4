/** The path of `kubectl logs` through the gateway, from the API server's proxy to a TLS handshake with this device. */
import type { Duplex } from "node:stream";
import { createSecureContext, TLSSocket } from "node:tls";
import type { Settings } from "../../config/settings.ts";
import { Api } from "../../kube/api.ts";
import { NodeView } from "../../node/node-view.ts";
import { advertisedGateway } from "../../node/status.ts";
import { selfSign } from "../../pki/x509.ts";
import { ProblemBoard } from "../../problems/board.ts";
import { type Finding, raise, skip } from "../../problems/checklist.ts";
import { problem } from "../../problems/problem.ts";
import { silentLog } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import type { Link } from "../../transport/link.ts";
import { formatService, type ServicePort } from "../../values/service.ts";
import { joinHostPort } from "../../values/url.ts";
import type { Route } from "../protocol.ts";
import { GatewayClient, type GatewayClientParts } from "./client.ts";
import { GatewayKey } from "./key.ts";
import { GatewayRequests } from "./requests.ts";

export interface GatewayCheckParts {
  service: ServicePort;
  settings: Settings;
  system: System;
  link: Link;
  write: boolean;
  agentRunning: boolean;
}

/** With no agent to be woken, this holds the stream until the signal aborts, and answers a handshake and no more. */
async function standIn(parts: Omit<GatewayClientParts, "problems" | "serve">, signal: AbortSignal): Promise<void> {
  const { system, log, view } = parts;
  const { certificatePem, keyPem } = selfSign(system.generateKey(), [view.name], 0, system.clock.wallMs());
  const secureContext = createSecureContext({ cert: certificatePem, key: keyPem });
  const serve = (stream: Duplex, _from: string, onAuthorized: () => void): void => {
    new TLSSocket(stream, { isServer: true, secureContext }).on("error", () => {}).resume();
    onAuthorized();
  };
  const problems = new ProblemBoard(system.clock, log);
  const client = new GatewayClient({ ...parts, problems, serve });
  await new Promise<void>((resolve, reject) => {
    client.changed.subscribe(resolve);
    problems.changed.subscribe(resolve);
    client.run(signal).catch(reject);
  });
  for (const found of problems.list()) raise(found);
}

export async function checkGateway(parts: GatewayCheckParts, signal: AbortSignal): Promise<Finding> {
  const { service, settings, system, link, write, agentRunning } = parts;
  if (settings.nodeApi === "off") return skip("enableServer is off");
  const requests = new GatewayRequests(service, settings.nodeName, link, system.clock);
  const explained = <T>(work: Promise<T>): Promise<T> => work.catch((error) => raise(requests.problemOf(error)));
  await explained(requests.challenge(signal));
  (await explained(requests.tunnel(undefined, signal))).destroy();

  const api = new Api(link, system.clock);
  const view = new NodeView(api, settings.nodeName);
  const log = silentLog();
  const ownKey = async (): ReturnType<GatewayKey["matching"]> =>
    new GatewayKey(system, settings.certDir, log).matching(view.node);
  const node = await view.refresh(signal);
  const advertised = node && advertisedGateway(node.status);
  // A stream would have the gateway store a port, unless the node has one.
  if (!agentRunning && !write && !(advertised && (await ownKey()))) {
    return { detail: `${formatService(service)} answers, and takes an upgrade; the rest needs the agent, or --write` };
  }
  if (!agentRunning) await standIn({ service, system, log, api, link, view, certDir: settings.certDir }, signal);
  const remedy = "Restart the agent with --gateway. If it has that, see: limpet status";
  const key = (await ownKey()) ?? raise(problem("gateway-unavailable", "the Node lacks this device's key", remedy));
  const route: Route = await explained(requests.check(key, signal));
  const target = joinHostPort(route.address, route.port);
  if (agentRunning && !Bun.deepEquals(route, advertised)) {
    raise(problem("gateway-unavailable", `the Node does not advertise ${target}`, remedy));
  }
  return { detail: `a call to ${target} came through ${formatService(service)} to this device` };
}
