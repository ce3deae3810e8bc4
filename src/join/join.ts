import type { Arguments } from "../config/arguments.ts";
import type { Settings } from "../config/settings.ts";
import { fileForJoin, planChange } from "../config/settings-change.ts";
import { CLIENT_SIGNER, RequestEnded, requestCertificate } from "../identity/certificates/request.ts";
import { type Credential, credentialOf } from "../identity/credential.ts";
import { type BootstrapToken, discover, NotSignedYet, pinOf } from "../identity/discovery.ts";
import { type NodeClient, openNodeClient } from "../identity/node-client.ts";
import { unwritable } from "../identity/store.ts";
import { DAEMON_SET_ADVICE } from "../install/node-advice.ts";
import { Api } from "../kube/api.ts";
import { hasStatus, retryAfterMs } from "../kube/status-error.ts";
import { whoAmI } from "../kube/who-am-i.ts";
import { parseCertificates } from "../pki/pem.ts";
import { describe, hasCode, type Problem, ProblemError, problemOf } from "../problems/problem.ts";
import { sleep, withDeadline } from "../system/async.ts";
import { Backoff, retry } from "../system/backoff.ts";
import { loadLibc } from "../system/libc.ts";
import type { System } from "../system/system.ts";
import { anonymous, type ConnectionConfig, type Endpoint, fixedCredential } from "../transport/access.ts";
import { Link } from "../transport/link.ts";
import type { Network } from "../transport/network.ts";
import { realNetwork } from "../transport/real-network.ts";
import { formatDuration } from "../values/duration.ts";
import { formatTime } from "../values/time.ts";
import { JoinSettings } from "./join-settings.ts";

export interface JoinRequest {
  /** With no CA yet. */
  endpoint: Endpoint;
  token: BootstrapToken;
  pins: string[];
  timeoutMs: number;
}

/** A person is waiting, so a failure that may pass is retried for this long, not until `--timeout`. */
const RETRY_FOR_MS = 20_000;

/** One run of `limpet join`. */
class Joining {
  /** What it last said that it was waiting for. */
  waitingFor: Problem | undefined;

  constructor(
    private readonly request: JoinRequest,
    private readonly setUp: JoinSettings,
    private readonly nodeName: string,
    private readonly client: NodeClient,
    private readonly system: System,
    private readonly network: Network,
    private readonly signal: AbortSignal,
  ) {}

  /** The credential from an earlier join, if that was to this cluster and still works. */
  async existing(): Promise<Credential | undefined> {
    const { credentials, link, files } = this.client;
    const endpoint = (await files.kubeconfig.load().catch(() => undefined))?.endpoint;
    if (!endpoint?.ca || endpoint.server.href !== this.request.endpoint.server.href) return undefined;
    if (!parseCertificates(endpoint.ca).some((ca) => this.request.pins.includes(pinOf(ca)))) return undefined;
    const accepted = await whoAmI(new Api(link, this.system.clock), this.signal).catch(() => undefined);
    const credential = credentials.active?.credential;
    if (!accepted || !credential || credential.source === "previous") return undefined;
    await this.#retrying(() => this.setUp.apply(new Api(link, this.system.clock), false, this.signal));
    return credential;
  }

  async join(): Promise<Credential> {
    const { nodeName } = this;
    const { time } = this.client;
    const { store, kubeconfig } = this.client.files;
    const { token, pins } = this.request;
    const stored = <T>(work: Promise<T>): Promise<T> =>
      work.catch((error: unknown) => Promise.reject(unwritable(store.folder, error)));
    const endpoint = await this.#retrying(() =>
      discover((to) => this.#api(anonymous(to)), this.request.endpoint, token, pins, this.signal),
    );
    this.system.stdout(`Verified ${endpoint.server.host} by the token's signature and the CA's hash.\n`);

    const key = (await store.pendingKey()) ?? this.system.generateKey();
    await stored(store.setPendingKey(key));
    const api = this.#api({
      endpoint,
      pair: undefined,
      headers: { authorization: `Bearer ${token.id}.${token.secret}` },
    });
    const certificateRequest = { key, nodeName, via: "bootstrap", signer: CLIENT_SIGNER };
    try {
      const pair = await this.#retrying(() =>
        requestCertificate(api, this.system, certificateRequest, (why) => this.#reportWait(why), this.signal),
      );
      const credential = credentialOf("store", store.currentPath, pair);
      const asNode = this.#api({ endpoint, pair: credential.pair, headers: {} });
      await this.#prove(asNode);
      await this.#retrying(() => this.setUp.refuseNameInUse(asNode, time.nowMs, this.signal));
      await this.#retrying(() => this.setUp.apply(asNode, true, this.signal));
      await stored(store.save(credential, time.nowMs()));
      await kubeconfig.write(endpoint, endpoint.proxy, store.currentPath).catch((error: unknown) => {
        throw unwritable(kubeconfig.path, error);
      });
      await stored(store.setPendingKey(undefined));
      return credential;
    } catch (error) {
      if (hasCode(error, "node-name-in-use")) await stored(store.setPendingKey(undefined));
      if (!(error instanceof RequestEnded)) throw error;
      await stored(store.setPendingKey(undefined));
      throw new ProblemError("csr-denied", error.message, "Find out why, then run `limpet join` again.");
    }
  }

  async #prove(asNode: Api): Promise<void> {
    await this.#retrying(() => whoAmI(asNode, this.signal)).catch((error: unknown) => {
      if (hasStatus(error, 401))
        throw new RequestEnded("the API server rejects the certificate that the cluster issued");
      if (!hasStatus(error, 403, 404)) throw error;
    });
  }

  #api(access: ConnectionConfig): Api {
    const { system, network, signal } = this;
    const link = new Link({
      system,
      network,
      signal,
      time: this.client.time,
      credentials: fixedCredential(access),
      maxRedialMs: 2000,
    });
    return new Api(link, system.clock, link.connected);
  }

  #reportWait(why: Problem): void {
    if (why.message !== this.waitingFor?.message) this.system.stdout(`Waiting: ${describe(why)}\n`);
    this.waitingFor = why;
  }

  #retrying<T>(work: () => Promise<T>): Promise<T> {
    const { clock, random } = this.system;
    const endMs = clock.monotonicMs() + RETRY_FOR_MS;
    const attempt = (): Promise<T> =>
      work().catch(async (error: unknown) => {
        await sleep(clock, retryAfterMs(error), this.signal);
        throw error;
      });
    return retry(clock, new Backoff(random, 500, 4000), this.signal, attempt, (error) => {
      const mayPass = hasCode(error, "connection-timeout", "connection-lost", "server-error", "server-throttling");
      if (!(mayPass || error instanceof NotSignedYet) || clock.monotonicMs() >= endMs) throw error;
      this.#reportWait(problemOf(error));
    });
  }
}

function nextSteps(settings: Settings, start: string, { expiresMs, source }: Credential, nowMs: number): string {
  const stayOff =
    expiresMs && source !== "exec"
      ? `The device can stay off until ${formatTime(expiresMs)} (${formatDuration(expiresMs - nowMs)}). A running agent renews its certificate.\n`
      : "";
  const advice = settings.containerRuntimeEndpoint ? "" : DAEMON_SET_ADVICE;
  return `${advice}Its kubeconfig is ${settings.kubeconfig}.\n${stayOff}${start}`;
}

/** `limpet join`: gets a node certificate with a bootstrap token, stores the settings, and writes the kubeconfig. */
export async function join(
  request: JoinRequest,
  args: Arguments,
  settings: Settings,
  system: System,
  stopSignal: AbortSignal,
): Promise<void> {
  const setUp = new JoinSettings(
    args,
    settings,
    await planChange(args, system, await fileForJoin(args, system)),
    system,
  );
  await setUp.refuseUnfinishedReset();
  await setUp.refuseDamagedConfig();
  await setUp.suggestRuntime();
  let joining: Joining | undefined;
  const late = (): Error => {
    const why = joining?.waitingFor;
    const message = `gave up after ${formatDuration(request.timeoutMs)}${why ? `: ${why.message}` : ""}`;
    return new ProblemError(
      why?.code ?? "connection-timeout",
      message,
      why ? `Running the same join again resumes it. ${why.remedy}` : "Run the same join again to resume it.",
    );
  };
  await withDeadline(system.clock, request.timeoutMs, stopSignal, late, async (signal) => {
    const network = realNetwork(system.clock, loadLibc());
    const client = await openNodeClient({ settings, system, network, signal });
    joining = new Joining(request, setUp, settings.nodeName, client, system, network, signal);
    const existing = await joining.existing();
    const credential = existing ?? (await joining.join());
    system.stdout(`This device has ${existing ? "already " : ""}joined as ${settings.nodeName}.\n`);
    system.stdout(nextSteps(settings, await setUp.startAgent(), credential, client.time.nowMs()));
  });
}
