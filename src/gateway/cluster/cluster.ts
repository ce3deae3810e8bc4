/** The gateway's own connection to the API server, by a kubeconfig or by its pod's service account. */
import * as v from "valibot";
import { ConfigError, readConfigFile } from "../../config/config-error.ts";
import { openClient } from "../../identity/client.ts";
import { KubeconfigFile } from "../../identity/sources/kubeconfig-file.ts";
import { Sources } from "../../identity/sources/sources.ts";
import { Api } from "../../kube/api.ts";
import { TrustedTime } from "../../pki/trusted-time.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problemOf } from "../../problems/problem.ts";
import { sleep } from "../../system/async.ts";
import type { Loops } from "../../system/loops.ts";
import type { System } from "../../system/system.ts";
import { Failover } from "../../transport/failover.ts";
import { realNetwork } from "../../transport/real-network.ts";
import { joinHostPort } from "../../values/url.ts";

const ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount";
const PROBE_EVERY_MS = 10_000;
const EXEC_TIMEOUT_MS = 20_000;

export interface ClusterParts {
  kubeconfig: string | undefined;
  system: System;
  loops: Loops;
  problems: ProblemBoard;
  signal: AbortSignal;
}

/** A kubeconfig that exists only in memory, and names the service account's files, which are read as they rotate. */
async function serviceAccount({ disk, env }: System): Promise<KubeconfigFile> {
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port } = env;
  if (!host || !port) {
    throw new ConfigError(
      "--kubeconfig",
      "it is missing, and this is no pod",
      "Give it, or see limpet gateway manifest.",
    );
  }
  const namespace = await readConfigFile(disk, "the pod's service account", `${ACCOUNT}/namespace`);
  const server = `https://${joinHostPort(host, Number(port))}`;
  const text = JSON.stringify({
    "current-context": "pod",
    contexts: [{ name: "pod", context: { cluster: "pod", user: "pod", namespace: namespace.toString().trim() } }],
    clusters: [{ name: "pod", cluster: { server, "certificate-authority": `${ACCOUNT}/ca.crt` } }],
    users: [{ name: "pod", user: { tokenFile: `${ACCOUNT}/token` } }],
  });
  const read: typeof disk.read = async (path, maxBytes) =>
    path === ACCOUNT ? Buffer.from(text) : disk.read(path, maxBytes);
  return new KubeconfigFile({ disk: { ...disk, read }, env }, ACCOUNT, "the pod's service account");
}

/** Throws a `ConfigError` for a mistake in the files. An API server that cannot be reached is only a problem. */
export async function connectToCluster(parts: ClusterParts): Promise<{ api: Api; namespace: string }> {
  const { system, loops, problems, signal } = parts;
  const { clock } = system;
  const kubeconfig = parts.kubeconfig
    ? new KubeconfigFile(system, parts.kubeconfig, "--kubeconfig")
    : await serviceAccount(system);
  const loaded = await kubeconfig.load();
  if (!loaded) throw new ConfigError("--kubeconfig", `there is no file ${kubeconfig.path}`, "Correct the path.");
  await kubeconfig.staticCredential(loaded.config);

  const time = new TrustedTime(clock);
  const probe = (api: Api, own: AbortSignal): Promise<unknown> =>
    api.call({ method: "GET", path: "/version" }, v.unknown(), own);
  const { link, credentials } = openClient({
    settings: { metered: false, heartbeatMs: PROBE_EVERY_MS, apiServers: [] },
    system,
    network: realNetwork(clock, undefined),
    time,
    sources: new Sources({ system, time, kubeconfig, execTimeoutMs: EXEC_TIMEOUT_MS }),
    probe,
    signal,
  });
  loops.start("credential", (own, pulse) => credentials.run(own, pulse));

  // The gateway has no Lease, so this takes the heartbeat's part in noticing a dead connection.
  const probing = new Api(new Failover(link, clock), clock);
  loops.start("connection", async (own) => {
    for (;;) {
      problems.report("connection", await probe(probing, own).then(() => undefined, problemOf));
      await sleep(clock, PROBE_EVERY_MS, own);
    }
  });
  return { api: new Api(link, clock, link.connected), namespace: loaded.config.namespace ?? "default" };
}
