import type { Api } from "../../kube/api.ts";
import { path } from "../../kube/paths.ts";
import { hasStatus } from "../../kube/status-error.ts";
import type { Finding } from "../../problems/checklist.ts";
import { hasCode } from "../../problems/problem.ts";
import type { NamespacedName } from "../../values/names.ts";
import type { Client } from "../client.ts";
import { bundleIn, ConfigMapSchema, configMapsOf, forbidden, proveBundle } from "./ca-bundle.ts";

/** Reads the bundle and tries it on the API server, as the agent would, and stores nothing. */
export async function checkCaBundle(
  api: Api,
  { link, credentials }: Client,
  source: NamespacedName,
  signal: AbortSignal,
): Promise<Finding> {
  const name = `${source.namespace}/${source.name}`;
  try {
    const bundle = bundleIn(
      await api.find(configMapsOf(source) + path`/${source.name}`, ConfigMapSchema, signal),
      source,
    );
    await proveBundle(bundle, source, link, (await credentials.current(signal)).endpoint, signal);
    return { detail: `bundle ${bundle.id} in ${name} verifies the API server` };
  } catch (error) {
    const fault = hasStatus(error, 403) ? forbidden(source) : error;
    if (!hasCode(fault, "ca-bundle-unusable")) throw error;
    return { detail: `${name} cannot be used`, warning: fault.problem };
  }
}
