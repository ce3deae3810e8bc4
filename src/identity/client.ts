import type { Settings } from "../config/settings.ts";
import type { Api } from "../kube/api.ts";
import type { TrustedTime } from "../pki/trusted-time.ts";
import type { System } from "../system/system.ts";
import { Link } from "../transport/link.ts";
import type { DialOptions, Network } from "../transport/network.ts";
import { Credentials } from "./credentials.ts";
import type { Sources } from "./sources/sources.ts";
import { TimeCheck } from "./time-check.ts";

/** A link to the API server, and the credentials that it carries. */
export interface Client {
  link: Link;
  credentials: Credentials;
}

export interface ClientParts {
  settings: Pick<Settings, "metered" | "heartbeatMs" | "apiServers">;
  system: System;
  network: Network;
  time: TrustedTime;
  sources: Sources;
  /** Absent for a credential that is not a node's. */
  nodeName?: string;
  probe(api: Api, signal: AbortSignal): Promise<unknown>;
  onStep?: DialOptions["onStep"];
  /** Closes the link. */
  signal: AbortSignal;
}

/** Each needs the other: the link asks for the credential, and a new credential is tested on the link. */
export function openClient({
  settings,
  system,
  network,
  time,
  sources,
  nodeName,
  probe,
  onStep,
  signal,
}: ClientParts): Client {
  const { metered, heartbeatMs, apiServers } = settings;
  const link = new Link({
    system,
    network,
    time,
    metered,
    apiServers,
    onStep,
    signal,
    maxRedialMs: Math.min(14_000, Math.max(2000, 0.7 * heartbeatMs)),
    credentials: {
      current: (own) => credentials.current(own),
      rejected: (config, own) => credentials.rejected(config, own),
      accepted: (config) => credentials.accepted(config),
    },
  });
  const credentials: Credentials = new Credentials({
    link,
    clock: system.clock,
    time,
    timeCheck: new TimeCheck(link, system, metered),
    sources,
    nodeName,
    pollMs: Math.min(10_000, heartbeatMs),
    probe,
    signal,
  });
  return { link, credentials };
}
