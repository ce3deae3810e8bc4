import type { Api } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import type { ReportedVersion } from "../node/reported-version.ts";
import { type Finding, skip } from "../problems/checklist.ts";

export async function checkVersion(api: Api, version: ReportedVersion, signal: AbortSignal): Promise<Finding> {
  try {
    await version.ask(api, signal);
    return { detail: version.describe(), warning: version.skew() };
  } catch (error) {
    if (hasStatus(error, 403, 404)) return skip("the API server does not show its version");
    throw error;
  }
}
