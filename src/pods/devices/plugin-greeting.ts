/** Asks a plugin that was found what it is, and tells it whether it is registered. It is loaded for the first one. */

import { basename, dirname, join, resolve } from "node:path";
import type { Decoded } from "../../cri/codec.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { onAbort, sleep } from "../../system/async.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import type { Log } from "../../system/log.ts";
import { quote } from "../../values/invalid.ts";
import type { Host } from "../host/host.ts";
import type { DeviceManager } from "./device-manager.ts";
import { PluginInfo, RegistrationStatus } from "./plugin-api.ts";
import { KUBELET_FOLDER } from "./source.ts";

export interface GreetingParts {
  clock: Clock;
  log: Log;
  problems: ProblemBoard;
  host: Pick<Host, "files" | "pluginSockets">;
  openDevices(): Promise<DeviceManager>;
}

const SERVICE = "/pluginregistration.Registration/";
const LIMITS = { messageBytes: 16 << 10, rate: { burstBytes: 64 << 10, bytesPerSecond: 1 << 10 } };
const CALL_TIMEOUT_MS = 10_000;
/** A socket is there a moment before its plugin answers, and stays when its plugin is killed. */
const RETRY = { firstMs: 500, capMs: 300_000 };

async function register(parts: GreetingParts, socket: string, info: Decoded<typeof PluginInfo>): Promise<void> {
  const registration = await (await parts.openDevices()).registration();
  await registration.admit(() => {
    const endpoint = resolve("/", info.endpoint || socket);
    if (!endpoint.startsWith(`${KUBELET_FOLDER}/`))
      throw new Error(`the endpoint ${quote(endpoint)} is not under ${KUBELET_FOLDER}`);
    const version = info.versions.includes("v1beta1") ? "v1beta1" : info.versions.join();
    return { version, endpoint, resourceName: info.name };
  });
}

/**
 * A CSI driver's registrar exits when it is declined, and its pod would restart without end. So a plugin is told only
 * once, which a file beside its socket records. The problem stands for as long as the socket does.
 */
async function decline(
  { problems, host }: GreetingParts,
  socket: string,
  { type, name }: Decoded<typeof PluginInfo>,
  notify: (reason: string) => Promise<unknown>,
  signal: AbortSignal,
): Promise<void> {
  signal.throwIfAborted();
  const what = type === "CSIPlugin" ? "CSI drivers" : `plugins of the type ${quote(type)}`;
  const reason = `${quote(name)} is not registered: this node runs limpet, which does not support ${what}`;
  problems.report(`plugin ${socket}`, problem("plugin-not-supported", reason));
  const told = join(dirname(socket), `.${basename(socket)}.declined`);
  if ((await host.files.sizeOf(told)) !== undefined) return;
  await host.files.writeFile(told, "", 0o600);
  await notify(reason);
}

/** Tries until the plugin is registered and knows it, or is of a kind that never will be. */
export async function greetPlugin(parts: GreetingParts, socket: string, signal: AbortSignal): Promise<void> {
  const { clock, log, host, problems } = parts;
  const clearProblem = (): void => problems.report(`plugin ${socket}`, undefined);
  onAbort(signal, clearProblem);
  let isRegistered = false;
  for (let waitMs = RETRY.firstMs; ; waitMs = Math.min(RETRY.capMs, 2 * waitMs)) {
    const channel = host.pluginSockets.dial(socket, LIMITS);
    const call = (method: string, request: Uint8Array): Promise<Buffer> =>
      channel.call(SERVICE + method, request, CALL_TIMEOUT_MS, signal);
    const notify = (error: string): Promise<unknown> =>
      call("NotifyRegistrationStatus", RegistrationStatus.encode({ isRegistered: !error, error }));
    // A plugin that is refused may exit before it answers.
    const refuse = (reason: string): Promise<unknown> => notify(reason).catch(() => {});
    try {
      const info = PluginInfo.decode(await call("GetInfo", new Uint8Array()));
      if (info.type !== "DevicePlugin") return await decline(parts, socket, info, refuse, signal);
      const refusal: string = isRegistered ? "" : await register(parts, socket, info).then(() => "", messageOf);
      isRegistered = !refusal;
      if (isRegistered) return await notify("").then(clearProblem);
      await refuse(refusal);
    } catch (error) {
      signal.throwIfAborted();
      const message = `cannot tell the device plugin at ${socket} that it is registered: ${messageOf(error)}`;
      if (isRegistered) problems.report(`plugin ${socket}`, problem("device-plugin-failing", message));
      log.debug("a plugin does not answer", { socket, cause: messageOf(error) });
    } finally {
      channel.close();
    }
    await sleep(clock, waitMs, signal);
  }
}
