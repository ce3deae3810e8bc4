import type { Topic } from "../system/async.ts";

/** What the Node's status needs to know of the container runtime. `agent/` supplies it when one is set. */
export interface RuntimeReport {
  /** `unknown` until the runtime has been asked once: Ready is then left as it stands, so a restart does not flap it. */
  condition: { state: "unknown" } | { state: "ready" } | { state: "not-ready"; message: string };
  /** Like `containerd://1.6.20`. */
  version: string | undefined;
  /** The port of the node API, if it is served. */
  servingPort: number | undefined;
  /** Where the API server must dial in its place, if that is a gateway. */
  gateway?: { address: string; port: number } | undefined;
}

export interface RuntimeSource {
  report(): RuntimeReport;
  /** Published when the report changes, so that the status follows at once. */
  readonly changed: Topic;
}
