import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import type { Log } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import type { NodeClient } from "../node-client.ts";
import { ClientCertificate } from "./client-certificate.ts";
import { CertificateManager } from "./manager.ts";

/** The manager of the node's client certificate. The caller runs it. */
export function clientCertificateManager(
  client: NodeClient,
  { nodeName, metered }: Pick<Settings, "nodeName" | "metered">,
  system: System,
  problems: ProblemBoard,
  log: Log,
): CertificateManager {
  const use = new ClientCertificate(client, system.clock);
  const manager = new CertificateManager({ use, nodeName, metered, system, nowMs: client.time.nowMs, problems, log });
  client.credentials.changed.subscribe(manager.recheck);
  return manager;
}
