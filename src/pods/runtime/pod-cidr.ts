import type { Runtime } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import type { NodeView } from "../../node/node-view.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { Wakeup } from "../../system/async.ts";
import { Backoff, type Random } from "../../system/backoff.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { CALL_TIMEOUT_MS } from "./runtime-facts.ts";
import type { RuntimeMonitor } from "./runtime-monitor.ts";

interface PodCidrParts {
  clock: Clock;
  random: Random;
  problems: ProblemBoard;
  view: Pick<NodeView, "node" | "changed">;
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "state" | "changed" | "checkNow">;
}

/** Tells the runtime the Node's pod CIDR, and again whenever the runtime has been down. */
export async function sendPodCidr(parts: PodCidrParts, signal: AbortSignal): Promise<never> {
  const { clock, problems, view, runtime, runtimeMonitor } = parts;
  const wakeup = new Wakeup();
  const backoff = new Backoff(parts.random, 1000, 60_000);
  let sent = "";
  view.changed.subscribe(wakeup.ring);
  runtimeMonitor.changed.subscribe(() => {
    if (runtimeMonitor.state.kind !== "up") sent = "";
    wakeup.ring();
  });

  async function send(podCidr: string): Promise<void> {
    await runtime.call("UpdateRuntimeConfig", { config: { podCidr } }, signal, CALL_TIMEOUT_MS).catch((error) => {
      if (!hasGrpcStatus(error, GRPC.unimplemented)) throw error;
    });
    sent = podCidr;
    // containerd may write its CNI config from it.
    runtimeMonitor.checkNow();
  }

  for (;;) {
    const podCidr = view.node?.spec.podCIDRs?.join();
    try {
      if (podCidr && podCidr !== sent && runtimeMonitor.state.kind === "up") await send(podCidr);
      backoff.reset();
      problems.report("pod CIDR", undefined);
      await wakeup.wait(clock, Infinity, signal);
    } catch (error) {
      signal.throwIfAborted();
      const message = `the container runtime does not take the Node's pod CIDR ${podCidr}: ${messageOf(error)}`;
      if (backoff.failures > 0) problems.report("pod CIDR", problem("pod-support-failing", message));
      await wakeup.wait(clock, backoff.nextMs(), signal);
    }
  }
}
