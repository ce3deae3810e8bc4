import type { KeyObject } from "node:crypto";
import * as v from "valibot";
import type { Api, Call } from "../../kube/api.ts";
import { path } from "../../kube/paths.ts";
import { isNotFound } from "../../kube/status-error.ts";
import type { NodeView } from "../../node/node-view.ts";
import { publicKeyDer } from "../../pki/signing-request.ts";
import { sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { PodHandle } from "../managed-pod.ts";
import { list, text } from "../spec/fields.ts";
import type { Projection } from "../spec/pod.ts";
import { CertificatesApi } from "./certificates-api.ts";
import { newKey, proofOfPossession, stubRequest } from "./pod-certificate-keys.ts";

type Source = NonNullable<Projection["podCertificate"]>;

const Account = v.object({ metadata: v.object({ uid: v.string() }) });
const Request = v.object({
  metadata: v.object({ name: v.string(), creationTimestamp: v.string() }),
  status: v.optional(
    v.object({
      conditions: list(v.object({ type: v.string(), reason: text, message: text })),
      certificateChain: text,
      beginRefreshAt: v.nullish(v.string()),
    }),
    {},
  ),
});

/** A signer that works has answered by then, and the pod is spared a failure. */
const SIGNING_MS = 1000;
/** Nothing is asked for more often, whether the signer denies it or wants it renewed at once. */
const LEAST_RENEWAL_MS = 600_000;

/** Times are in uptime, since a certificate ages while the device sleeps. */
interface Entry {
  /** The key, then its chain, in PEM. */
  bundle?: string;
  renewAtMs: number;
  /** It is kept across tries, since an RSA key takes a small device many seconds. */
  nextKey?: KeyObject | undefined;
  pending?: { name: string; askedAtMs: number } | undefined;
  denial?: { message: string; untilMs: number };
}

/** One pod's certificates, each from a PodCertificateRequest. Their keys never leave the device. */
export class PodCertificates {
  readonly #api: CertificatesApi;
  readonly #entries = new Map<string, Entry>();

  constructor(
    private readonly parts: { clock: Clock; api: Api; view: Pick<NodeView, "node"> },
    private readonly handle: PodHandle,
    stored: Record<string, string> = {},
  ) {
    this.#api = new CertificatesApi(parts.api);
    // How long the device was off is not known, so a stored one is replaced as soon as it can be.
    for (const [key, bundle] of Object.entries(stored)) this.#entries.set(key, { bundle, renewAtMs: 0 });
  }

  get stored(): Record<string, string> {
    return Object.fromEntries([...this.#entries].flatMap(([key, { bundle }]) => (bundle ? [[key, bundle]] : [])));
  }

  get renewInMs(): number {
    return Math.min(...[...this.#entries.values()].map(({ renewAtMs }) => renewAtMs - this.parts.clock.uptimeMs()));
  }

  /** If there is no new one, a pod goes on with its old one. */
  async get(key: string, source: Source, warn: (error: unknown) => void, signal: AbortSignal): Promise<string> {
    const entry = this.#entries.get(key) ?? { renewAtMs: 0 };
    this.#entries.set(key, entry);
    if (entry.bundle && this.parts.clock.uptimeMs() < entry.renewAtMs) return entry.bundle;
    try {
      entry.bundle = await this.#renew(entry, source, signal);
    } catch (error) {
      const failure = new Error(`no certificate from ${source.signerName}: ${messageOf(error)}`);
      if (!entry.bundle) throw failure;
      warn(failure);
    }
    return entry.bundle;
  }

  async #renew(entry: Entry, source: Source, signal: AbortSignal): Promise<string> {
    const { clock, api } = this.parts;
    if (!api.reachability.isReachable) throw new Error("the API server does not answer");
    if (entry.denial && clock.uptimeMs() < entry.denial.untilMs) throw new Error(entry.denial.message);
    const key = entry.nextKey ?? (await newKey(source.keyType));
    entry.nextKey = key;
    if (!entry.pending) {
      entry.pending = { askedAtMs: clock.uptimeMs(), name: await this.#create(source, key, signal) };
      await sleep(clock, SIGNING_MS, signal);
    }
    const { name, askedAtMs } = entry.pending;
    const read: Call = {
      method: "GET",
      path: path`/namespaces/${this.handle.pod.metadata.namespace}/podcertificaterequests/${name}`,
    };
    const { metadata, status } = await this.#api
      .call(() => read, Request, signal)
      .catch((error) => {
        // The control plane removes old requests.
        if (isNotFound(error)) entry.pending = undefined;
        throw error;
      });
    const refused = status.conditions?.find(({ type }) => type === "Denied" || type === "Failed");
    if (!refused && !status.certificateChain) throw new Error(`the PodCertificateRequest ${name} waits for its signer`);
    entry.pending = undefined;
    if (refused) {
      const message = `${refused.type}: ${refused.reason}: ${refused.message}`;
      entry.denial = { message, untilMs: clock.uptimeMs() + LEAST_RENEWAL_MS };
      throw new Error(message);
    }
    // Both dates are the cluster's, so the device's clock does not matter.
    const freshMs = Date.parse(status.beginRefreshAt ?? "") - Date.parse(metadata.creationTimestamp);
    entry.renewAtMs = askedAtMs + Math.max(LEAST_RENEWAL_MS, freshMs || 0);
    entry.nextKey = undefined;
    return `${key.export({ type: "pkcs8", format: "pem" })}${status.certificateChain}`;
  }

  async #create(source: Source, key: KeyObject, signal: AbortSignal): Promise<string> {
    const { api, view } = this.parts;
    const { metadata, spec } = this.handle.pod;
    const { name, namespace, uid } = metadata;
    const serviceAccountName = spec.serviceAccountName ?? "default";
    const accountPath = path`/api/v1/namespaces/${namespace}/serviceaccounts/${serviceAccountName}`;
    const account = await api.call({ method: "GET", path: accountPath }, Account, signal);
    const base64 = (bytes: Buffer): string => bytes.toString("base64");
    const callIn = (version: string): Call => ({
      method: "POST",
      path: path`/namespaces/${namespace}/podcertificaterequests`,
      body: {
        metadata: { generateName: "req-", ownerReferences: [{ apiVersion: "v1", kind: "Pod", name, uid }] },
        spec: {
          signerName: source.signerName,
          podName: name,
          podUID: uid,
          serviceAccountName,
          serviceAccountUID: account.metadata.uid,
          nodeName: spec.nodeName,
          nodeUID: view.node?.metadata.uid,
          maxExpirationSeconds: source.maxExpirationSeconds,
          unverifiedUserAnnotations: source.userAnnotations,
          ...(version === "v1"
            ? { stubPKCS10Request: base64(stubRequest(key)) }
            : { pkixPublicKey: base64(publicKeyDer(key)), proofOfPossession: base64(proofOfPossession(key, uid)) }),
        },
      },
    });
    return (await this.#api.call(callIn, Request, signal)).metadata.name;
  }
}
