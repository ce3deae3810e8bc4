/** Carries out the action of a probe or a lifecycle hook. */

import { isIPv6 } from "node:net";
import type { Runtime } from "../../cri/runtime.ts";
import { RUNTIME_TIMEOUT_MS } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import { sleep, withDeadline } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Machine } from "../../system/machine.ts";
import { formatDuration } from "../../values/duration.ts";
import { joinHostPort } from "../../values/url.ts";
import type { PodHandle } from "../managed-pod.ts";
import type { RuntimeMonitor } from "../runtime/runtime-monitor.ts";
import { expand } from "../spec/environment.ts";
import type { Container, Handler } from "../spec/pod.ts";
import { probeGrpc } from "./grpc.ts";
import { probeHttp } from "./http.ts";
import { probeTcp } from "./tcp.ts";

export interface HandlerParts {
  clock: Clock;
  machine: Pick<Machine, "addresses">;
  runtime: Runtime;
  runtimeMonitor: Pick<RuntimeMonitor, "state">;
}

/** `unknown` says nothing of the container: the runtime could not be asked, say. */
export type Result = { kind: "passed"; warning?: string } | { kind: "failed" | "unknown"; message: string };

export interface HandlerCall {
  handler: Handler;
  container: Container;
  runId: string;
  timeoutMs: number;
  /** A hook's request counts as delivered whatever the status of the reply. */
  isHook: boolean;
}

const PASSED: Result = { kind: "passed" };

async function execute(
  { runtime, runtimeMonitor }: HandlerParts,
  action: HandlerCall,
  command: string[],
  signal: AbortSignal,
): Promise<Result> {
  const request = { id: action.runId, command, timeoutSeconds: Math.ceil(action.timeoutMs / 1000) };
  try {
    const reply = await runtime.call("ExecSync", request, signal, action.timeoutMs + RUNTIME_TIMEOUT_MS);
    if (reply.exitCode === 0) return PASSED;
    const output = Buffer.concat([reply.stdout.subarray(0, 1000), reply.stderr.subarray(0, 1000)]).toString();
    return { kind: "failed", message: output.trim() || `exit code ${reply.exitCode}` };
  } catch (error) {
    signal.throwIfAborted();
    const timedOut = hasGrpcStatus(error, GRPC.deadline) && runtimeMonitor.state.kind === "up";
    if (timedOut) return { kind: "failed", message: `command timed out after ${formatDuration(action.timeoutMs)}` };
    return { kind: "unknown", message: messageOf(error) };
  }
}

/** As for the kubelet, a probe's command sees the variables that the spec lists, and a hook's sees none. */
function commandOf({ container, isHook }: HandlerCall, words: string[]): string[] {
  const values = new Map(container.env?.map(({ name, value = "" }) => [name, value]));
  return isHook ? words : words.map((word) => expand(word, (name) => values.get(name)));
}

export async function runHandler(
  parts: HandlerParts,
  handle: PodHandle,
  action: HandlerCall,
  signal: AbortSignal,
): Promise<Result> {
  const { handler, container, timeoutMs } = action;
  const { exec, httpGet, tcpSocket, grpc } = handler;
  const { clock, machine } = parts;
  if (exec) return execute(parts, action, commandOf(action, exec.command), signal);
  const network = httpGet ?? tcpSocket ?? grpc;
  const named = (httpGet ?? tcpSocket)?.host;
  const [own = ""] = handle.downwardValues().podIps;
  // A modem that drops takes the device's address with it, and that must not pass for a container's failure.
  const hasLostHostIp = network && !named && handle.pod.spec.hostNetwork && !machine.addresses().includes(own);
  const host = named || (hasLostHostIp ? (isIPv6(own) ? "::1" : "127.0.0.1") : own);
  const port =
    container.ports?.find(({ name }) => name && name === network?.port)?.containerPort ?? Number(network?.port);
  if (network && !host) return { kind: "unknown", message: "the pod has no address" };
  if (network && !(port > 0 && port < 65536)) return { kind: "unknown", message: `there is no port ${network.port}` };
  const late = (): Error => new Error(`no answer in ${formatDuration(timeoutMs)}`);
  let result = PASSED;
  try {
    await withDeadline(clock, timeoutMs, signal, late, async (scope) => {
      if (tcpSocket) return probeTcp(host, port, scope);
      if (grpc) return probeGrpc(host, port, grpc.service ?? "", timeoutMs, clock, scope);
      if (!httpGet) return sleep(clock, 1000 * (handler.sleep?.seconds ?? 0), scope);
      const origin = `${httpGet.scheme === "HTTPS" ? "https" : "http"}://${joinHostPort(host, port)}`;
      const url = new URL(origin + (httpGet.path ?? "").replace(/^\/?/, "/"));
      const { status, body } = await probeHttp(url, httpGet.httpHeaders ?? [], scope);
      if (status >= 400 && !action.isHook) throw new Error(`HTTP probe failed with statuscode: ${status}`);
      if (status >= 300) result = { kind: "passed", warning: `Probe terminated redirects, Response body: ${body}` };
    });
    return result;
  } catch (error) {
    signal.throwIfAborted();
    if (hasLostHostIp)
      return { kind: "unknown", message: `the device no longer has the address ${own}: ${messageOf(error)}` };
    return { kind: "failed", message: messageOf(error) };
  }
}
