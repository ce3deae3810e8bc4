/** Builds the client with which a device speaks as its node. */
import * as v from "valibot";
import type { Settings } from "../config/settings.ts";
import { leasePath } from "../kube/paths.ts";
import { TimeFile } from "../pki/time-file.ts";
import { TrustedTime } from "../pki/trusted-time.ts";
import type { System } from "../system/system.ts";
import type { DialOptions, Network } from "../transport/network.ts";
import { CSRS } from "./certificates/request.ts";
import { type Client, openClient } from "./client.ts";
import { type IdentityFiles, openIdentityFiles } from "./files.ts";
import { Sources } from "./sources/sources.ts";

export interface NodeClientParts {
  settings: Settings;
  system: System;
  network: Network;
  /** Closes the link. */
  signal: AbortSignal;
  onStep?: DialOptions["onStep"];
}

export interface NodeClient extends Client {
  files: IdentityFiles;
  sources: Sources;
  time: TrustedTime;
  timeFile: TimeFile;
  /** A second client, with the bootstrap credential, which lasts until the signal aborts. */
  openBootstrap(signal: AbortSignal): Client;
}

/** Touches neither the network nor a plugin. */
export async function openNodeClient({
  settings,
  system,
  network,
  signal,
  onStep,
}: NodeClientParts): Promise<NodeClient> {
  const { nodeName, execTimeout: execTimeoutMs } = settings;
  const files = await openIdentityFiles(settings, system);
  const timeFile = await TimeFile.load(system, settings.rootDir);
  const time = new TrustedTime(system.clock, timeFile.storedMs);
  const node = { files, renews: settings.rotateCertificates };
  const sources = new Sources({ system, time, kubeconfig: files.kubeconfig, execTimeoutMs, node });
  const { link, credentials } = openClient({
    settings,
    system,
    network,
    time,
    sources,
    nodeName,
    probe: (api, own) => api.find(leasePath(nodeName), v.unknown(), own),
    onStep,
    signal,
  });
  const openBootstrap = (lifetime: AbortSignal): Client =>
    openClient({
      settings,
      system,
      network,
      time,
      sources: new Sources({ system, time, kubeconfig: files.bootstrap ?? files.kubeconfig, execTimeoutMs }),
      probe: (api, own) => api.find(`${CSRS}/limpet`, v.unknown(), own),
      onStep,
      signal: lifetime,
    });
  return { link, credentials, files, sources, time, timeFile, openBootstrap };
}
