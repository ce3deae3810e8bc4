/** What the node API needs to know of the pods. Each answer is a snapshot: ask again to see a change. */
import type { ContainerState } from "../cri/messages.ts";

/** One run of a container. */
export interface RunView {
  /** The runtime's id, without a prefix. */
  id: string;
  state: ContainerState;
  /** The live log. Rotated ones lie beside it, uncompressed, as `N.log.YYYYMMDD-hhmmss`. */
  logPath: string;
  /** 0 if it never started. */
  startedAtMs: number;
}

export interface ContainerView {
  name: string;
  /** The newest run, which may have exited. */
  current: RunView | undefined;
  /** The run that `lastState` describes, for `--previous`. While the container waits to restart, that is `current`. */
  previous: RunView | undefined;
  /** Why it is waiting, if it is, such as `ContainerCreating` or `CrashLoopBackOff`. */
  waitingReason: string | undefined;
}

export interface PodView {
  namespace: string;
  name: string;
  /** A static pod's own, not its mirror's. */
  uid: string;
  /** Set while the pod has a sandbox that is ready. */
  sandboxId: string | undefined;
  /** Init, ordinary and ephemeral containers. */
  containers: ContainerView[];
}

export interface PodLookup {
  find(namespace: string, name: string): PodView | undefined;
  all(): PodView[];
}
