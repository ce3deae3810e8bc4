/** Carries out the action of a probe or a lifecycle hook. */

import { isIPv6 } from "node:net";
import { RUNTIME_TIMEOUT_MS } from "../../cri/runtime.ts";
import { GRPC, hasGrpcStatus } from "../../grpc/protocol.ts";
import { sleep, withDeadline } from "../../system/async.ts";
import { messageOf } from "../../system/errors.ts";
import { formatDuration } from "../../values/duration.ts";
import { joinHostPort } from "../../values/url.ts";
import type { PodState } from "../managed-pod.ts";
import { expand } from "../spec/environment.ts";
import type { Container, Handler } from "../spec/pod.ts";
import { knockGrpc, knockHttp, knockTcp } from "./http.ts";

/** `unknown` says nothing of the container: the runtime could not be asked, say. */
export type Result = { kind: "passed" } | { kind: "failed" | "unknown"; message: string };

export interface Action {
  handler: Handler;
  container: Container;
  runId: string;
  timeoutMs: number;
  /** A hook's request counts as delivered whatever the status of the reply. */
  isHook: boolean;
}

const PASSED: Result = { kind: "passed" };

async function execute({ context }: PodState, action: Action, command: string[], signal: AbortSignal): Promise<Result> {
  const request = { id: action.runId, command, timeoutSeconds: Math.ceil(action.timeoutMs / 1000) };
  try {
    const reply = await context.runtime.call("ExecSync", request, signal, action.timeoutMs + RUNTIME_TIMEOUT_MS);
    if (reply.exitCode === 0) return PASSED;
    const output = Buffer.concat([reply.stdout.subarray(0, 1000), reply.stderr.subarray(0, 1000)]).toString();
    return { kind: "failed", message: output.trim() || `exit code ${reply.exitCode}` };
  } catch (error) {
    signal.throwIfAborted();
    const timedOut = hasGrpcStatus(error, GRPC.deadline) && context.monitor.state.kind === "up";
    if (timedOut) return { kind: "failed", message: `command timed out after ${formatDuration(action.timeoutMs)}` };
    return { kind: "unknown", message: messageOf(error) };
  }
}

/** As for the kubelet, a probe's command sees the variables that the spec lists, and a hook's sees none. */
function commandOf({ container, isHook }: Action, words: string[]): string[] {
  const values = new Map(container.env?.map(({ name, value = "" }) => [name, value]));
  return isHook ? words : words.map((word) => expand(word, (name) => values.get(name)));
}

export async function perform(state: PodState, action: Action, signal: AbortSignal): Promise<Result> {
  const { handler, container, timeoutMs } = action;
  const { exec, httpGet, tcpSocket, grpc } = handler;
  const { clock, machine } = state.context.system;
  if (exec) return execute(state, action, commandOf(action, exec.command), signal);
  const network = httpGet ?? tcpSocket ?? grpc;
  const named = (httpGet ?? tcpSocket)?.host;
  const [own = ""] = state.surroundings().podIps;
  // A modem that drops takes the device's address with it, and that must not pass for a container's failure.
  const adrift = network && !named && state.pod.spec.hostNetwork && !machine.addresses().includes(own);
  const host = named || (adrift ? (isIPv6(own) ? "::1" : "127.0.0.1") : own);
  const port =
    container.ports?.find(({ name }) => name && name === network?.port)?.containerPort ?? Number(network?.port);
  if (network && !host) return { kind: "unknown", message: "the pod has no address" };
  if (network && !(port > 0 && port < 65536)) return { kind: "unknown", message: `there is no port ${network.port}` };
  const late = (): Error => new Error(`no answer in ${formatDuration(timeoutMs)}`);
  try {
    await withDeadline(clock, timeoutMs, signal, late, async (scope) => {
      if (tcpSocket) return knockTcp(host, port, scope);
      if (grpc) return knockGrpc(host, port, grpc.service ?? "", timeoutMs, clock, scope);
      if (!httpGet) return sleep(clock, 1000 * (handler.sleep?.seconds ?? 0), scope);
      const origin = `${httpGet.scheme === "HTTPS" ? "https" : "http"}://${joinHostPort(host, port)}`;
      const url = new URL(origin + (httpGet.path ?? "").replace(/^\/?/, "/"));
      const status = await knockHttp(url, httpGet.httpHeaders ?? [], scope);
      if (status >= 400 && !action.isHook) throw new Error(`HTTP probe failed with statuscode: ${status}`);
    });
    return PASSED;
  } catch (error) {
    signal.throwIfAborted();
    if (adrift) return { kind: "unknown", message: `the device no longer has the address ${own}: ${messageOf(error)}` };
    return { kind: "failed", message: messageOf(error) };
  }
}
