/** Adds pods to a simulated world: the real pod manager over a model runtime, and what must always hold of them. */

import type { Contribution, Core } from "../../../src/agent/feature.ts";
import { startPods } from "../../../src/agent/features/pods.ts";
import type { Pods } from "../../../src/pods/pods.ts";
import { condition, type Json } from "../../support/api.ts";
import { Dice, MINUTE } from "../world/time.ts";
import { NAME, World, type WorldOptions } from "../world/world.ts";
import { featuresWithPods } from "./features.ts";
import { ModelHardware } from "./model-hardware.ts";
import { ModelHost } from "./model-host.ts";
import { ModelRuntime } from "./model-runtime.ts";

export const PODS = "/api/v1/namespaces/default/pods";
/** Pods with the same value of this label are versions of one thing, and no two of them may run at once. */
export const EXCLUSIVE = "example.com/exclusive";
export const POD_FLAGS = [
  "--container-runtime-endpoint=/run/model.sock",
  "--enable-server=false",
  "--cluster-dns=10.96.0.10",
  "--node-labels=site=quay",
  "--resolv-conf=/etc/resolv.conf",
];

const isOver = (pod: Json): boolean => /^(Succeeded|Failed)$/.test(pod.status?.phase);

export class PodWorld {
  world!: World;
  runtime!: ModelRuntime;
  workloads!: Pods;
  /** When each pod's containers were started, by pod name. */
  readonly starts = new Map<string, number[]>();
  /** The pods that the agent has cause to stop though they are wanted, by UID. */
  readonly excused = new Set<string>();
  readonly hardware = new ModelHardware();
  readonly host = new ModelHost(this);
  #agentOnly = false;

  /** Its Node has been Ready for a minute. */
  static async ready(options: WorldOptions = {}): Promise<PodWorld> {
    const podWorld = PodWorld.off(options);
    podWorld.world.device.boot();
    await podWorld.world.until("Ready", () => podWorld.world.isReady, 2 * MINUTE);
    await podWorld.world.run(MINUTE);
    return podWorld;
  }

  static off(options: WorldOptions = {}): PodWorld {
    const podWorld = new PodWorld();
    podWorld.attach(new World({ ...options, ...podWorld.options(options.flags) }));
    return podWorld;
  }

  options(flags: string[] = []): WorldOptions {
    return { flags: [...POD_FLAGS, ...flags], features: featuresWithPods((core) => this.#startPods(core)) };
  }

  attach(world: World): void {
    this.world = world;
    this.runtime = new ModelRuntime(
      world.time,
      () => world.device.clock.wallMs(),
      new Dice(`${world.options.seed} runtime`),
    );
    world.disk.put("/etc/resolv.conf", "nameserver 192.0.2.53\n");
    let tokens = 0;
    world.server.subresources.set("token", (_, { spec }) => [201, { spec, status: { token: `token-${++tokens}` } }]);
    const succeeded = new Set<string>();
    const ran = new Set<string>();
    this.runtime.started.subscribe((container) => {
      const { uid, metadata, labels } = container;
      const name = labels["io.kubernetes.pod.name"];
      const twins = [...this.runtime.containers.values()].filter(
        (it) => it.uid === uid && it.metadata.name === metadata.name && it !== container,
      );
      const spec = this.pod(name)?.spec;
      world.note(`runtime: ${name}/${metadata.name} starts`);
      this.starts.set(name, [...(this.starts.get(name) ?? []), world.time.elapsedMs]);
      if (twins.some(({ state }) => state === "running")) world.fail(`${name}/${metadata.name} runs twice at once`);
      const groupOf = ({ sandboxId }: Json): string => this.runtime.sandboxes.get(sandboxId)?.labels[EXCLUSIVE];
      if (
        groupOf(container) &&
        this.runtime.running().some((it) => it.uid !== uid && groupOf(it) === groupOf(container))
      )
        world.fail(`${name} starts while another version of it runs`);
      const once = spec?.restartPolicy === "Never" && spec.containers.some((it: Json) => it.name === metadata.name);
      if (once && ran.has(`${uid} ${metadata.name}`)) world.fail(`${name} runs a second time`);
      ran.add(`${uid} ${metadata.name}`);
      if (succeeded.has(uid)) world.fail(`${name} runs again after it has finished`);
    });
    this.runtime.stopped.subscribe((uid) => {
      const pod = world.server.objects.under(PODS).find(({ metadata }) => metadata.uid === uid);
      const runsOut = pod?.spec.containers[0].command && this.runtime.running(uid).length === 0;
      if (pod && !pod.metadata.deletionTimestamp && !runsOut && !this.excused.has(uid)) {
        world.fail(`the agent stopped ${pod.metadata.name}, which is wanted`);
      }
    });
    world.server.objects.changed.subscribe(({ path, object }) => {
      if (!path.startsWith(PODS) || !isOver(object)) return;
      const { uid, name, deletionTimestamp } = object.metadata;
      succeeded.add(uid);
      const hasCause =
        deletionTimestamp || object.status.reason || this.excused.has(uid) || this.runtime.doubtful.has(uid);
      const isMirror = object.metadata.annotations?.["kubernetes.io/config.mirror"];
      const initCrashed = object.status.initContainerStatuses?.some((it: Json) => it.state.terminated?.exitCode === 1);
      if (!hasCause && !initCrashed && !isMirror && !ran.has(`${uid} main`))
        world.fail(`${name} has ended, though it provably never ran`);
    });
    world.time.checks.push(() => {
      const ready = [...this.runtime.sandboxes.values()].filter(({ state }) => state === "ready");
      if (new Set(ready.map(({ metadata }) => metadata.uid)).size < ready.length) world.fail("a pod has two sandboxes");
    });
  }

  pod(name: string): Json {
    return this.world.server.objects.get(`${PODS}/${name}`);
  }

  /** `command` is the model runtime's. */
  create(name: string, spec: Json = {}, command?: string[], metadata: Json = {}): Json {
    return this.world.server.objects.put(`${PODS}/${name}`, {
      metadata: { name, namespace: "default", ...metadata },
      spec: { nodeName: NAME, containers: [{ name: "main", image: "app:1", command }], ...spec },
      status: { phase: "Pending" },
    });
  }

  async run(name: string, spec: Json = {}): Promise<Json> {
    this.create(name, spec);
    await this.world.until(`${name} Ready`, () => this.isReady(name), MINUTE);
    return this.pod(name);
  }

  delete(name: string): void {
    const deletionTimestamp = new Date(this.world.time.dateMs).toISOString();
    this.world.server.objects.patch(`${PODS}/${name}`, {
      metadata: { deletionTimestamp, deletionGracePeriodSeconds: 30 },
    });
  }

  /** As the cluster sees it, and truly. */
  isReady(name: string): boolean {
    const pod = this.pod(name);
    const ids = this.runtime.running(pod?.metadata.uid).map(({ id }) => `model://${id}`);
    return (
      condition(pod, "Ready")?.status === "True" &&
      pod.status.containerStatuses.every((it: Json) => ids.includes(it.containerID))
    );
  }

  /** Every pod is Ready, has finished or met a full disk, and nothing else runs. */
  get isSettled(): boolean {
    const settled = (pod: Json): boolean =>
      !pod.metadata.deletionTimestamp &&
      (/rejected.*DiskPressure/.test(pod.status.message) ||
        (pod.spec.containers[0].command ? isOver(pod) : this.isReady(pod.metadata.name)));
    return (
      this.world.server.objects.under(PODS).every(settled) &&
      this.runtime.running().every(({ uid }) => this.#isKnown(uid))
    );
  }

  /** The UIDs of the pods that are gone from the cluster, and still have a sandbox. */
  get orphans(): string[] {
    return [...this.runtime.sandboxes.values()]
      .map(({ metadata }) => metadata.uid)
      .filter((uid) => !this.#isKnown(uid));
  }

  /** Nothing is left of any pod that is gone from the cluster. */
  get isClean(): boolean {
    return this.orphans.length === 0 && [...this.runtime.cgroups].every((uid) => this.#isKnown(uid));
  }

  /** Containers go on running. Call `world.device.boot()` to start the agent again. */
  killAgent(): void {
    this.#agentOnly = true;
    this.world.device.cutPower();
    this.#agentOnly = false;
  }

  #isKnown(uid: string): boolean {
    return this.world.server.objects.under(PODS).some(({ metadata }) => metadata.uid === uid);
  }

  async #startPods(parts: Core): Promise<Contribution> {
    parts.signal.addEventListener("abort", () => {
      if (this.#agentOnly) return;
      this.runtime.cutPower();
      this.host.volumes.clear();
    });
    const runtime = this.runtime.client(parts.system.clock, parts.signal);
    const started = await startPods(parts, runtime, this.host.client(parts.system.clock));
    this.workloads = started.services?.pods;
    return started;
  }
}
