import * as v from "valibot";
import type { Settings } from "../../config/settings.ts";
import type { Api } from "../../kube/api.ts";
import type { Query } from "../../kube/paths.ts";
import { toPem } from "../../pki/pem.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Projection } from "../spec/pod.ts";
import { CertificatesApi } from "./certificates-api.ts";

type Source = NonNullable<Projection["clusterTrustBundle"]>;

const BundleList = v.object({
  items: v.nullish(v.array(v.object({ spec: v.object({ trustBundle: v.string() }) })), []),
});
/** They are read again, and not watched: trust anchors change rarely, and with notice. */
const REFRESH_MS = { usual: 300_000, metered: 3_600_000 };

/** Undefined selects no bundle. */
function queryOf({ name, signerName, labelSelector }: Source): Query | undefined {
  if (name) return { fieldSelector: `metadata.name=${name}` };
  if (!labelSelector) return undefined;
  const terms = [
    ...Object.entries(labelSelector.matchLabels ?? {}).map(([key, value]) => `${key}=${value}`),
    ...(labelSelector.matchExpressions ?? []).map(({ key, operator, values = [] }) => {
      if (operator === "Exists" || operator === "DoesNotExist") return operator === "Exists" ? key : `!${key}`;
      return `${key} ${operator.toLowerCase()} (${values.join()})`;
    }),
  ];
  return { fieldSelector: `spec.signerName=${signerName}`, labelSelector: terms.join() };
}

/** The ClusterTrustBundles that one pod mounts. */
export class TrustBundles {
  readonly #api: CertificatesApi;
  readonly #held = new Map<string, { pem: string; renewAtMs: number }>();

  constructor(
    private readonly parts: { settings: Pick<Settings, "metered">; clock: Clock; api: Api },
    stored: Record<string, string> = {},
  ) {
    this.#api = new CertificatesApi(parts.api);
    for (const [key, pem] of Object.entries(stored)) this.#held.set(key, { pem, renewAtMs: 0 });
  }

  get stored(): Record<string, string> {
    return Object.fromEntries([...this.#held].map(([key, { pem }]) => [key, pem]));
  }

  get renewInMs(): number {
    return Math.min(...[...this.#held.values()].map(({ renewAtMs }) => renewAtMs - this.parts.clock.uptimeMs()));
  }

  /** If they cannot be read, a pod goes on with those that it has. */
  async get(key: string, source: Source, warn: (error: unknown) => void, signal: AbortSignal): Promise<string> {
    const { settings, clock } = this.parts;
    const held = this.#held.get(key);
    if (held && clock.uptimeMs() < held.renewAtMs) return held.pem;
    try {
      const pem = await this.#read(source, signal);
      this.#held.set(key, { pem, renewAtMs: clock.uptimeMs() + REFRESH_MS[settings.metered ? "metered" : "usual"] });
      return pem;
    } catch (error) {
      const failure = new Error(
        `cannot get the ClusterTrustBundle ${source.name ?? source.signerName}: ${messageOf(error)}`,
      );
      if (!held) throw failure;
      warn(failure);
      return held.pem;
    }
  }

  async #read(source: Source, signal: AbortSignal): Promise<string> {
    if (!this.parts.api.reachability.isReachable) throw new Error("the API server does not answer");
    const query = queryOf(source);
    const list =
      query &&
      (await this.#api.call(() => ({ method: "GET", path: "/clustertrustbundles", query }), BundleList, signal));
    if (!list?.items.length && !source.optional) throw new Error("there is none");
    const blocks = (list?.items ?? []).flatMap(({ spec }) => [
      ...spec.trustBundle.matchAll(/-----BEGIN CERTIFICATE-----([^-]*)-----END/g),
    ]);
    const certificates = new Set(blocks.map(([, base64 = ""]) => base64.replace(/\s/g, "")));
    return [...certificates]
      .sort()
      .map((base64) => toPem("CERTIFICATE", Buffer.from(base64, "base64")))
      .join("");
  }
}
