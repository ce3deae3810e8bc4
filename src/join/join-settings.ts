/** The part of `limpet join` that sets the agent up. It comes before the credential is stored, so before any Node. */

import { isResetUnfinished, isRootFolderClaimed } from "../agent/root-folder.ts";
import type { Arguments } from "../config/arguments.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { KUBELETS_RUNTIME } from "../config/resolve.ts";
import { SETTING_FLAGS, type Settings } from "../config/settings.ts";
import type { SettingsChange } from "../config/settings-change.ts";
import { clusterFile, USUAL_DOMAIN } from "../config/stored-settings.ts";
import { unwritable } from "../identity/store.ts";
import { exists, installedBinary } from "../install/files.ts";
import { askAgent, existingNodeAdvice, untaintAdvice } from "../install/node-advice.ts";
import { damageInConfig } from "../install/previous-config.ts";
import { isService } from "../install/reset.ts";
import { attempt, execute, isBooted, SERVICE, systemctl } from "../install/service.ts";
import type { Api } from "../kube/api.ts";
import { NodeSchema } from "../kube/objects.ts";
import { nodePath } from "../node/node-view.ts";
import { ProblemError } from "../problems/problem.ts";
import { removeDurably, writeDurably } from "../system/durable.ts";
import { reasonOf } from "../system/errors.ts";
import { loadLibc } from "../system/libc.ts";
import type { System } from "../system/system.ts";
import { NO_RUNTIME_TAINT } from "../values/taints.ts";
import { clusterDns, orRefused } from "./cluster-dns.ts";
import { lacksCniConfig } from "./cni-hint.ts";
import { isNameInUse } from "./name-check.ts";

const RUNTIMES = [
  KUBELETS_RUNTIME,
  "/run/crio/crio.sock",
  "/run/k3s/containerd/containerd.sock",
  "/run/cri-dockerd.sock",
];

/** For a trial and the wait after it has been undone. */
const INSTALL_TIMEOUT_MS = 600_000;

function quoted(value: string): string {
  return /^[\w./:=,-]+$/.test(value) ? value : `'${value.replaceAll("'", "'\\''")}'`;
}

function asFlags(args: Arguments, flags: string[]): string {
  return flags.flatMap((flag) => (args.flags.get(flag) ?? []).map((value) => ` --${flag}=${quoted(value)}`)).join("");
}

export class JoinSettings {
  #isStored = true;

  constructor(
    private readonly args: Arguments,
    private readonly settings: Settings,
    private readonly change: SettingsChange,
    private readonly system: System,
  ) {}

  /** Starts the service if it is installed and stopped, as after a reset, and says what is left to do. */
  async startAgent(): Promise<string> {
    const { settings, system } = this;
    const hasService = (await this.#installedBinary()) && (await isBooted()) && (await isService(settings, system));
    const isEnabled = hasService && (await attempt(system, ["systemctl", "is-enabled", SERVICE])).exit === 0;
    // Until its next look at the kubeconfig, an agent that was waiting would go on saying that the device has not joined.
    const isWaiting =
      isEnabled && (await askAgent(settings))?.problems.some(({ code }) => code === "credential-missing");
    if (isEnabled && (await attempt(system, ["systemctl", isWaiting ? "restart" : "start", SERVICE])).exit === 0)
      return "The service is running. Next:\n  limpet wait --ready\n";
    if (await isRootFolderClaimed(settings.rootDir, loadLibc()).catch(() => false)) return "The agent is running.\n";
    return `Next, start the agent:\n${this.#startCommands()}\n`;
  }

  /** The commands that start the agent with these settings. */
  #startCommands(): string {
    const needed = this.#isStored ? ["config", "config-dir", "root-dir"] : Object.keys(SETTING_FLAGS);
    const suitsService =
      this.#isStored && this.change.path === DEFAULT_CONFIG_FILE && !this.args.flags.has("config-dir");
    return suitsService ? "  sudo limpet install\n  limpet wait --ready" : `  limpet${asFlags(this.args, needed)}`;
  }

  /** `api` has the node's own credential. It is safe to repeat. */
  async apply(api: Api, isNewJoin: boolean, signal: AbortSignal): Promise<void> {
    const { change, system } = this;
    const dnsChanged = await this.#storeDns(api, isNewJoin, signal);
    const installed = await this.#installedBinary();
    const fileChanged = await change.store().catch((error: unknown) => {
      // The service would register without them. Any other agent can still be given them as flags.
      if (installed) throw unwritable(change.path, error);
      system.stdout(`Cannot store the settings in ${change.path}: ${reasonOf(error)}.\n`);
      this.#isStored = false;
    });
    for (const sentence of change.dropped) system.stdout(`${sentence}.\n`);
    if (this.#isStored) system.stdout(change.summary);
    // A join that was cut short may have stored the settings and got no further.
    const isOutdated = fileChanged || (isNewJoin && change.keys.length > 0);
    if (installed && fileChanged && !isNewJoin) await this.#installOnTrial(installed);
    else if (installed && (isOutdated || dnsChanged)) await this.#restartService(installed);
    else if (!isNewJoin && (fileChanged || dnsChanged)) system.stdout("Restart the agent, if it is running.\n");
    await this.#updateNode(api, signal);
  }

  /** The agent would finish that reset, and with it remove the new identity. */
  async refuseUnfinishedReset(): Promise<void> {
    if (await isResetUnfinished(this.settings.rootDir))
      throw new Error("a reset of this device was cut short. Finish it first: sudo limpet reset --force");
  }

  async refuseDamagedConfig(): Promise<void> {
    const damage = (await this.#installedBinary()) && (await damageInConfig(this.system));
    if (damage) throw damage;
  }

  /** `api` has the new credential, of which nothing is stored yet. */
  async refuseNameInUse(api: Api, nowMs: () => number, signal: AbortSignal): Promise<void> {
    const { args, settings, system } = this;
    if (!(await isNameInUse(api, settings, system, nowMs(), signal))) return;
    const kept = [...args.flags.keys()].filter((flag) => !["token", "node-name", "hostname-override"].includes(flag));
    const token = args.flags.has("token") ? " --token=-" : "";
    const name = `${settings.nodeName.slice(0, 240)}-${system.random().toString(36).slice(2, 6)}`;
    const line = `sudo limpet join ${quoted(args.positionals[0] ?? "")}${token}${asFlags(args, kept)} --node-name=${name}`;
    throw new ProblemError(
      "node-name-in-use",
      `another device is alive as the Node ${settings.nodeName}, so nothing was changed`,
      `Switch that device off to replace it, or join under another name${token && ", and type the token"}: ${line}`,
    );
  }

  /** The node may be Ready with its old settings, and `install` puts those back if it does not return. */
  async #installOnTrial(binary: string): Promise<void> {
    this.system.stdout("Restarting the service with these settings.\n");
    const { exit, stdout, stderr } = await attempt(this.system, [binary, "install"], INSTALL_TIMEOUT_MS);
    this.system.stdout(stdout);
    this.system.stderr(stderr);
    if (exit !== 0) throw new Error("the service does not work with the new settings.");
  }

  /** Comes before the join, since a Node that registers without a runtime keeps a taint. */
  async suggestRuntime(): Promise<void> {
    if (this.settings.containerRuntimeEndpoint) return;
    for (const socket of RUNTIMES) {
      if (!(await exists(socket).catch(() => false))) continue;
      const flag = `--container-runtime-endpoint=unix://${socket}`;
      return this.system.stdout(
        `This node will run no pods, though the device has a runtime. To use it, join with ${flag}\n`,
      );
    }
  }

  /** A service that cannot start must not cost the certificate, which is stored after this. */
  async #restartService(binary: string): Promise<void> {
    await execute(this.system, [binary, "install", "--no-start"]);
    if (!(await isBooted())) return;
    await systemctl(this.system, "try-restart", SERVICE).catch(() =>
      this.system.stdout("The service did not start again. For the cause, run: journalctl -u limpet -n 50\n"),
    );
  }

  async #installedBinary(): Promise<string | undefined> {
    if (this.change.path !== DEFAULT_CONFIG_FILE || process.geteuid?.() !== 0) return undefined;
    return installedBinary();
  }

  /** Resolves to whether that changed anything. */
  async #storeDns(api: Api, isNewJoin: boolean, signal: AbortSignal): Promise<boolean> {
    const { settings, system } = this;
    const path = clusterFile(settings.rootDir);
    const dns = await clusterDns(api, signal);
    if (dns && dns.clusterDomain === undefined && !settings.given.has("clusterDomain"))
      system.stdout(
        `The cluster does not publish its DNS domain, so pods get ${USUAL_DOMAIN}, with a warning. To confirm or correct that, join again with --cluster-domain.\n`,
      );
    if (!dns && settings.containerRuntimeEndpoint && settings.clusterDNS.length === 0)
      system.stdout("The cluster does not publish its DNS. Pods need it: give --cluster-dns and --cluster-domain.\n");
    if (await lacksCniConfig(settings, system, signal))
      system.stdout(
        "The device has no CNI config. Unless the cluster sends one, join again with --pod-network device, and limpet gives pods their network, Services and DNS.\n",
      );
    const text = dns && `${JSON.stringify({ version: 1, ...dns })}\n`;
    const old = await system.disk.read(path, 4096).catch(() => undefined);
    // What an earlier join stored may be another cluster's.
    if (text === old?.toString() || !(text || isNewJoin)) return false;
    try {
      await (text ? writeDurably(system.disk, path, text) : removeDurably(system.disk, path));
      const domain = dns?.clusterDomain ? `, for "${dns.clusterDomain}"` : "";
      if (dns) system.stdout(`The cluster's DNS is ${dns.clusterDNS.join(", ")}${domain}.\n`);
      return true;
    } catch (error) {
      system.stdout(`Cannot store the cluster's DNS in ${path}: ${reasonOf(error)}.\n`);
      return false;
    }
  }

  /** A label that is given again must replace the administrator's, and only an administrator can add a taint. */
  async #updateNode(api: Api, signal: AbortSignal): Promise<void> {
    const { args, settings, system } = this;
    const path = nodePath(settings.nodeName);
    const node = await api.call({ method: "GET", path }, NodeSchema, signal).catch(orRefused);
    if (!node) return;
    if (args.flags.has("node-labels")) {
      const body = { metadata: { labels: settings.nodeLabels } };
      await api.write({ method: "PATCH", path, patch: "merge", body }, signal);
    }
    const has = ({ key, effect }: { key: string; effect: string }): boolean =>
      node.spec.taints?.some((it) => it.key === key && it.effect === effect) ?? false;
    const lacking = args.flags.has("register-with-taints") ? settings.registerWithTaints.filter((it) => !has(it)) : [];
    system.stdout(existingNodeAdvice(settings.nodeName, lacking));
    if (settings.containerRuntimeEndpoint && has(NO_RUNTIME_TAINT))
      system.stdout(untaintAdvice(settings.nodeName, true));
  }
}
