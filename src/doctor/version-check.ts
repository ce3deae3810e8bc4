import * as v from "valibot";
import type { Api } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import { problem } from "../problems/problem.ts";
import { type Finding, skip } from "./checklist.ts";

/** Kubernetes supports a kubelet up to this many minor versions behind the API server, and none ahead. */
const MAX_MINORS_BEHIND = 3;

function minorOf(version: string): number {
  return Number(/^v?1\.(\d+)/.exec(version)?.[1]);
}

export async function checkVersion(api: Api, kubeletVersion: string, signal: AbortSignal): Promise<Finding> {
  try {
    const { gitVersion } = await api.call(
      { method: "GET", path: "/version" },
      v.object({ gitVersion: v.string() }),
      signal,
    );
    const behind = minorOf(gitVersion) - minorOf(kubeletVersion);
    const detail = `the API server is ${gitVersion}, and the Node reports ${kubeletVersion}`;
    const remedy = `Add this to the config file: kubeletVersion: v1.${minorOf(gitVersion)}.0`;
    return {
      detail,
      warning: behind < 0 || behind > MAX_MINORS_BEHIND ? problem("version-skew", detail, remedy) : undefined,
    };
  } catch (error) {
    if (hasStatus(error, 403, 404)) return skip("the API server does not show its version");
    throw error;
  }
}
