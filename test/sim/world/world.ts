/** One device, one cluster and the path between them, in simulated time. The same options give the same run. */
import type { AgentWorld } from "../../../src/agent/agent.ts";
import type { StatusReport } from "../../../src/health/status-report.ts";
import { Topic } from "../../../src/system/async.ts";
import { formatDuration } from "../../../src/values/duration.ts";
import { condition, type Json, leasePath, nodePath } from "../../support/api.ts";
import { base64, kubeconfigText } from "../../support/kubeconfig.ts";
import { ApiServer, type Arrival } from "./api-server.ts";
import { Authority } from "./authority.ts";
import { NodeController, Signer } from "./controllers.ts";
import { Device } from "./device.ts";
import { SimDisk } from "./disk.ts";
import { HOST, type Protocol } from "./network.ts";
import { EXEC_API, Plugin } from "./plugin.ts";
import { DAY, Dice, MINUTE, Time } from "./time.ts";
import { Wire } from "./wire.ts";

export const NAME = "edge-1";
export const USER = `system:node:${NAME}`;
export const ROOT = "/var/lib/limpet";
export const PKI = `${ROOT}/pki`;
export const CURRENT = `${PKI}/kubelet-client-current.pem`;

export interface WorldOptions {
  seed?: number;
  protocol?: Protocol;
  roundTripMs?: number;
  /** `joined` has a certificate in its store, as after `limpet join`. `none` needs `bootstrap`. Default: `joined`. */
  credential?: "joined" | "plugin token" | "plugin certificate" | "none";
  /** Of what the signer and the plugin issue. Default: a year. */
  lifeMs?: number;
  /** Of the stored certificate, at the start. */
  ageMs?: number;
  /** It has a bootstrap kubeconfig, whose token lasts. */
  bootstrap?: boolean;
  flags?: string[];
  /** Called at each boot. */
  features?: AgentWorld["features"];
  /** Told each line of the transcript. */
  onNote?(line: string): void;
}

/** What has happened since the last `world.observe()`. Times are `time.elapsedMs`. */
export interface Seen {
  requests: Arrival[];
  /** When the Lease was written. */
  renewals: number[];
  dials: number[];
  pluginRuns: number[];
  log: string[];
  /** When the node controller took Ready away. */
  lostReady: number[];
}

const TRANSCRIPT_TAIL = 60;

export class World {
  readonly time = new Time();
  readonly wire = new Wire(this.time);
  readonly goAway = new Topic();
  readonly logged = new Topic<string>();
  readonly authority: Authority;
  readonly server: ApiServer;
  readonly signer: Signer;
  readonly disk: SimDisk;
  readonly plugin: Plugin;
  readonly device: Device;
  seen: Seen = { requests: [], renewals: [], dials: [], pluginRuns: [], log: [], lostReady: [] };
  /** Of the whole transcript. Two runs with the same digest did the same things at the same times. */
  digest = 0;
  readonly #tail: string[] = [];
  #failure: Error | undefined;

  /** The device is off until `device.boot()`. */
  constructor(readonly options: WorldOptions = {}) {
    const { seed = 1, protocol = "h2", lifeMs = 365 * DAY, credential, bootstrap } = options;
    const { time, wire, goAway } = this;
    wire.roundTripMs = options.roundTripMs ?? wire.roundTripMs;
    const authority = new Authority(time, new Dice(`${seed} authority`));
    const server = new ApiServer(time, authority);
    this.authority = authority;
    this.server = server;
    this.signer = new Signer(time, server, authority, lifeMs);
    this.disk = new SimDisk(new Dice(`${seed} disk`));
    this.plugin = new Plugin(authority, USER, credential === "plugin token" ? "token" : "certificate", lifeMs);
    this.device = new Device({
      name: NAME,
      time,
      disk: this.disk,
      plugin: this.plugin,
      dice: new Dice(`${seed} device`),
      path: { wire, server, authority, protocol, goAway },
      flags: [...(bootstrap ? ["--bootstrap-kubeconfig=/etc/bootstrap.conf"] : []), ...(options.flags ?? [])],
      features: options.features,
      onLog: (line) => this.logged.publish(line),
      onFailure: (error) => this.fail(`the agent did not start: ${error}`),
    });
    server.stopped.subscribe(() => wire.resetFlows());
    this.#install(lifeMs);
    this.#record(new NodeController(time, server, NAME));
  }

  /** A world whose Node has been Ready for a minute. */
  static async ready(options: WorldOptions = {}): Promise<World> {
    const world = new World(options);
    world.device.boot();
    await world.until("Ready", () => world.isReady, 2 * MINUTE);
    await world.run(MINUTE);
    world.observe();
    return world;
  }

  get node(): Json {
    return this.server.objects.get(nodePath(NAME));
  }

  get lease(): Json {
    return this.server.objects.get(leasePath(NAME));
  }

  /** As the cluster sees it. */
  get isReady(): boolean {
    return condition(this.node, "Ready")?.status === "True" && this.lease !== undefined;
  }

  /** Whether the server feeds a watch of that collection on a flow that works. */
  isWatching(collection = "/api/v1/nodes"): boolean {
    return [...this.wire.flows].some(
      (flow) => flow.works && [...flow.watches].some((w) => w.path.startsWith(collection)),
    );
  }

  /** The agent's `/status`. */
  get status(): StatusReport {
    if (!this.device.agent) throw new Error("the agent is not running");
    return this.device.agent.health.report();
  }

  get problems(): string[] {
    return this.status.problems.map(({ code }) => code);
  }

  /** Starts a new record of what happens, which keeps the last renewal so that the next gap can be measured. */
  observe(): Seen {
    this.seen = {
      requests: [],
      renewals: this.seen.renewals.slice(-1),
      dials: [],
      pluginRuns: [],
      log: [],
      lostReady: [],
    };
    return this.seen;
  }

  /** The longest time without a renewal since `observe`, up to now. */
  get longestGapMs(): number {
    const times = [...this.seen.renewals, this.time.elapsedMs];
    return times.reduce((longest, atMs, at) => Math.max(longest, atMs - (times[at - 1] ?? atMs)), 0);
  }

  async run(spanMs: number): Promise<void> {
    await this.time.run(spanMs);
  }

  /** Resolves to how long it took. */
  async until(what: string, done: () => boolean, withinMs: number): Promise<number> {
    const fromMs = this.time.elapsedMs;
    if (!(await this.time.run(withinMs, done))) throw this.fail(`not ${what} within ${formatDuration(withinMs)}`);
    return this.time.elapsedMs - fromMs;
  }

  untilRenewal(withinMs = MINUTE): Promise<number> {
    const count = this.seen.renewals.length;
    return this.until("renewed", () => this.seen.renewals.length > count, withinMs);
  }

  note(text: string): void {
    const line = `${(this.time.elapsedMs / 1000).toFixed(3).padStart(12)} ${text}`;
    this.digest = Bun.hash.crc32(line, this.digest);
    if (this.#tail.push(line) > TRANSCRIPT_TAIL) this.#tail.shift();
    this.options.onNote?.(line);
  }

  /** Ends the run after this step, with the end of the transcript. */
  fail(why: string): Error {
    this.#failure ??= new Error(`${why}\n${this.#tail.join("\n")}`);
    return this.#failure;
  }

  kubeconfig(user: Json): string {
    return kubeconfigText({ server: `https://${HOST}`, "certificate-authority-data": base64(this.authority.ca) }, user);
  }

  /** Puts a pair in the store, as `limpet join` does. */
  storePair(lifeMs: number, ageMs = 0): void {
    const { cert, key } = this.authority.pair(USER, lifeMs, ageMs);
    const date = new Date(this.time.dateMs - ageMs).toISOString().slice(0, 19).replace(/[T:]/g, "-");
    this.disk.put(`${PKI}/kubelet-client-${date}.pem`, cert + key);
    this.disk.put(CURRENT, { linkTo: `kubelet-client-${date}.pem` });
    this.disk.put(`${ROOT}/kubeconfig`, this.kubeconfig({ "client-certificate": CURRENT, "client-key": CURRENT }));
  }

  #install(lifeMs: number): void {
    const { credential = "joined", bootstrap, ageMs } = this.options;
    if (credential === "joined") this.storePair(lifeMs, ageMs);
    if (credential.startsWith("plugin")) {
      this.disk.put(`${ROOT}/kubeconfig`, this.kubeconfig({ exec: { apiVersion: EXEC_API, command: "plugin" } }));
    }
    if (bootstrap) {
      const token = this.authority.token("system:bootstrap:abcdef", 3650 * DAY);
      this.disk.put("/etc/bootstrap.conf", this.kubeconfig({ token }));
    }
  }

  #record(controller: NodeController): void {
    const { time, server, wire } = this;
    server.arrived.subscribe((request) => {
      this.seen.requests.push(request);
      this.note(`${request.method} ${request.path}${request.user ? "" : " (not authenticated)"}`);
    });
    server.objects.changed.subscribe(({ type, path }) => {
      if (type !== "DELETED" && path === leasePath(NAME)) this.seen.renewals.push(time.elapsedMs);
    });
    wire.dialled.subscribe(() => {
      this.seen.dials.push(time.elapsedMs);
      this.note("dial");
    });
    this.plugin.started.subscribe(() => {
      this.seen.pluginRuns.push(time.elapsedMs);
      this.note("the plugin runs");
    });
    this.disk.writing.subscribe((step) => this.note(`disk: ${step}`));
    this.logged.subscribe((line) => {
      this.seen.log.push(line);
      this.note(`log: ${line}`);
      if (line.includes("a loop failed")) this.fail("a loop threw");
      if (line.includes("problem=internal-error")) this.fail("an error had no problem of its own");
      if (/secret-token|PRIVATE KEY/.test(line)) this.fail("a secret is in the log");
    });
    controller.markedUnknown.subscribe(() => {
      this.seen.lostReady.push(time.elapsedMs);
      this.note("the node controller marks the Node Unknown");
    });
    time.checks.push(() => {
      if (this.#failure) throw this.#failure;
    });
  }
}
