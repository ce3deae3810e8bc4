import type { Settings } from "../config/settings.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { CATALOGUE } from "../problems/catalogue.ts";
import { ProblemError, problem } from "../problems/problem.ts";
import { onAbort, settlesWithin, sleep, Topic, Wakeup } from "../system/async.ts";
import { messageOf } from "../system/errors.ts";
import { noteGarbage } from "../system/garbage.ts";
import type { Pulse } from "../system/loops.ts";
import type { System } from "../system/system.ts";
import { canonicalIp, type Family, familyOf, gatewayOf, isInRanges } from "../values/cidr.ts";
import type { ApiRouteFollower } from "./api-route.ts";
import type { BalancerAddresses } from "./balancer-addresses.ts";
import { iptablesProblems, nftablesProblems, overlapProblem, strandedProblem } from "./conflicts.ts";
import { type DeviceAddress, deviceAddresses } from "./device-links.ts";
import { listen } from "./dns/listener.ts";
import { respond } from "./dns/responder.ts";
import { Upstream } from "./dns/upstream.ts";
import { isHeadless, type ZoneInput } from "./dns/zone.ts";
import { Firewall } from "./firewall.ts";
import { claimForwarding } from "./forwarding.ts";
import type { LocalPod } from "./local-pod.ts";
import type { LocalPods } from "./local-pods.ts";
import { generation } from "./nftables.ts";
import { DNS_PORT, type RulesInput } from "./rules.ts";
import { type Service, serviceName } from "./service.ts";
import { balancerNames, isPublished, selectedPods, servicePorts } from "./service-ports.ts";
import type { ServiceStore } from "./service-store.ts";
import { UnservedServices } from "./unserved.ts";

interface NetworkParts {
  settings: Pick<Settings, "podCIDR" | "clusterDNS" | "clusterDomain" | "resolvConf">;
  system: Pick<System, "clock" | "disk" | "run" | "env">;
  problems: ProblemBoard;
  store: ServiceStore;
  pods: LocalPods;
  apiRoute: ApiRouteFollower;
  balancers: BalancerAddresses;
}

/** How soon a flushed firewall, a new address of the device or a refused caller is noticed. */
const CHECK_MS = 3000;
/** For what seldom changes and costs more to look at: the routes, and the older iptables. */
const SLOW_CHECK_MS = 30_000;
/** A caller connects as soon as it has its answer, so that waits this long for the rules to catch up. */
const RULES_WAIT_MS = 2000;
const GARBAGE_PER_PORT = 8192;

/** Keeps the rules and DNS in step with the Services and the device's pods. */
export class DeviceNetwork {
  /** Whether the last attempt to put the rules and DNS in place succeeded. */
  works = false;
  /** The device itself, or its API server, has an address in the pods' range. */
  isRangeTaken = false;
  readonly #wakeup = new Wakeup();
  readonly #firewall: Firewall;
  readonly #unserved: UnservedServices;
  /** Undefined once anything that it is made from has changed. */
  #input: RulesInput | undefined;
  /** What the kernel was last given. */
  #applied: RulesInput | undefined;
  readonly #synced = new Topic();
  #device: DeviceAddress[] = [];
  #routed = { hash: "", atMs: 0 };
  /** nftables counts its changes. The older iptables does not, so it is looked at now and then. */
  readonly #checked: { generation?: number | undefined; hasFailed?: boolean; atMs: number } = { atMs: -Infinity };
  #isListening = false;

  constructor(private readonly parts: NetworkParts) {
    const { system, store, pods, apiRoute, balancers } = parts;
    this.#firewall = new Firewall(system);
    this.#unserved = new UnservedServices(system.clock);
    for (const { changed } of [store, pods, apiRoute, balancers])
      changed.subscribe(() => {
        this.#input = undefined;
        this.#wakeup.ring();
      });
  }

  async run(signal: AbortSignal, pulse: Pulse): Promise<never> {
    const { clock } = this.parts.system;
    for (;;) {
      await this.#wakeup.wait(clock, CHECK_MS, signal);
      pulse(600_000);
      const beganMs = clock.monotonicMs();
      await this.sync(signal);
      // However fast things change, the rules take at most half of a processor.
      await sleep(clock, Math.min(CHECK_MS, Math.floor(clock.monotonicMs() - beganMs)), signal);
    }
  }

  /** A failure is a problem, and the next call tries again. */
  async sync(signal: AbortSignal): Promise<void> {
    const { problems } = this.parts;
    try {
      await this.#apply(signal);
      await this.#listen(signal);
      this.works = true;
      problems.report("pod network", undefined);
      await this.#reportConflicts(signal);
    } catch (error) {
      signal.throwIfAborted();
      this.works = false;
      const failure = problem("pod-network-failed", `cannot set up the pod network: ${messageOf(error)}`);
      problems.report("pod network", error instanceof ProblemError ? error.problem : failure);
    }
    this.#synced.publish();
  }

  async #apply(signal: AbortSignal): Promise<void> {
    const { settings, system, pods } = this.parts;
    const device = deviceAddresses(settings.podCIDR.map(gatewayOf));
    if (!Bun.deepEquals(device, this.#device)) this.#input = undefined;
    this.#device = device;
    await this.#yieldTakenRange(signal);
    const forwardsOnlyPods = await claimForwarding(settings.podCIDR.map(({ family }) => family));
    if (!Bun.deepEquals(forwardsOnlyPods, this.#input?.forwardsOnlyPods)) this.#input = undefined;
    this.#noteCallers();
    const input = this.#input ?? this.#makeInput(forwardsOnlyPods);
    this.#input = input;
    const isNew = input !== this.#applied || !this.#firewall.isIntact();
    if (isNew) await this.#firewall.apply(input, signal);
    const hash = isNew ? String(Bun.hash([input.deviceAddresses, input.ports.map(({ ip }) => ip)].join())) : undefined;
    const atMs = system.clock.monotonicMs();
    if (!this.works || (hash && hash !== this.#routed.hash) || atMs - this.#routed.atMs > SLOW_CHECK_MS) {
      await this.#firewall.route(input, device);
      this.#routed = { hash: hash ?? this.#routed.hash, atMs };
    }
    if (!isNew) return;
    await pods.save();
    this.#applied = input;
    noteGarbage(GARBAGE_PER_PORT * input.ports.length);
  }

  /** The rules, and each pod's link, would cut the device off from its cluster, and then nobody could mend it. */
  async #yieldTakenRange(signal: AbortSignal): Promise<void> {
    const { settings, apiRoute } = this.parts;
    const vital = [...this.#device.map(({ ip }) => ip), apiRoute.agentsIp ?? []].flat();
    const taken = vital.find((ip) => isInRanges(settings.podCIDR, ip));
    this.isRangeTaken = taken !== undefined;
    if (!taken) return;
    await this.#firewall.clear(signal);
    const message = `cannot set up the pod network: its range holds ${taken}, which is this device or its API server`;
    throw new ProblemError("pod-network-failed", message, CATALOGUE["pod-cidr-in-use"].remedy);
  }

  /** Offline, the device may lack the address that a pod on its network had. The gateway's is always there. */
  #reachablePods(): LocalPod[] {
    const hostIps = ({ ips }: LocalPod): string[] =>
      this.parts.settings.podCIDR.map((range) => {
        const isHeld = (ip: string): boolean =>
          familyOf(ip) === range.family && this.#device.some((it) => it.ip === ip);
        return ips.find(isHeld) ?? gatewayOf(range);
      });
    return this.parts.pods.list().map((pod) => (pod.hostNetwork ? { ...pod, ips: hostIps(pod) } : pod));
  }

  #makeInput(forwardsOnlyPods: Family[]): RulesInput {
    const { settings, store, apiRoute, balancers } = this.parts;
    const pods = this.#reachablePods();
    const own = this.#device.map(({ ip }) => ip);
    const remote = { apiServer: apiRoute.address, addressesOf: balancers.addressesOf };
    // Where the site's addresses overlap the Services', no Service may cut the device off from its cluster.
    const isVital = (ip: string): boolean => ip === apiRoute.agentsIp || own.includes(ip);
    return {
      ranges: settings.podCIDR,
      forwardsOnlyPods,
      dnsAddresses: settings.clusterDNS.map(canonicalIp),
      deviceAddresses: own,
      ports: servicePorts(store.services?.values() ?? [], pods, remote).filter(({ ip }) => !isVital(ip)),
      pods,
    };
  }

  #noteCallers(): void {
    const { settings, store } = this.parts;
    const called = this.#firewall.tried(settings.podCIDR.map(({ family }) => family));
    if (called.length === 0) return;
    const tried = new Set(called.map(({ ip, port }) => `${ip} ${port}`));
    for (const { ip, port, service, endpoints } of this.#applied?.ports ?? []) {
      const found = tried.has(`${ip} ${port}`) && store.services?.get(service);
      if (!found) continue;
      if (endpoints.length === 0) this.#unserved.noteTried(service);
      void this.#refreshBalancers(found);
    }
  }

  #isUnserved(name: string): boolean {
    const service = this.parts.store.services?.get(name);
    if (service && isHeadless(service))
      return !selectedPods(service, this.parts.pods.list()).some((pod) => isPublished(service, pod));
    return this.#applied?.ports.some((port) => port.service === name && port.endpoints.length === 0) ?? false;
  }

  async #reportConflicts(signal: AbortSignal): Promise<void> {
    const { settings, system, problems, pods } = this.parts;
    const ranges = settings.podCIDR;
    this.#unserved.forgetServed((name) => this.#isUnserved(name));
    problems.reportAll("unserved Services", this.#unserved.problems());
    problems.report("pod range", overlapProblem(ranges, this.#device));
    const stranded = pods
      .list()
      .filter(({ hostNetwork, ips }) => !hostNetwork && !ips.every((ip) => isInRanges(ranges, ip)));
    problems.report("stranded pods", strandedProblem(stranded));
    const now = generation();
    const isDue = system.clock.monotonicMs() - this.#checked.atMs >= SLOW_CHECK_MS;
    if (now !== this.#checked.generation || (isDue && this.#checked.hasFailed)) {
      const found = await nftablesProblems(system, ranges, signal);
      problems.reportAll("other tables", found);
      this.#checked.generation = now;
      this.#checked.hasFailed = found.some(({ code }) => code === "pod-support-failing");
    }
    if (!isDue) return;
    problems.reportAll("older iptables", await iptablesProblems(system, ranges, signal));
    this.#checked.atMs = system.clock.monotonicMs();
  }

  async #listen(signal: AbortSignal): Promise<void> {
    if (this.#isListening) return;
    const { settings, system, store } = this.parts;
    const { podCIDR: ranges, resolvConf } = settings;
    const gateways = ranges.map(gatewayOf);
    const ownAddresses = [...gateways, ...settings.clusterDNS.map(canonicalIp)];
    const domain = settings.clusterDomain.toLowerCase().replace(/\.$/, "");
    const responder = {
      zone: (): ZoneInput => ({ domain, ranges, services: store.services, pods: this.#reachablePods() }),
      upstream: new Upstream({ system, resolvConf, ownAddresses, signal }),
      onService: (service: Service, exists: boolean): Promise<void> => this.#onLookUp(service, exists, signal),
    };
    const listening = new AbortController();
    const detach = onAbort(signal, () => listening.abort());
    for (const ip of gateways) {
      const address = { ip, port: DNS_PORT };
      await listen(address, (query, over) => respond(query, over, responder), system.clock, listening.signal).catch(
        (error) => {
          detach();
          listening.abort();
          throw new Error(`DNS cannot listen on port ${DNS_PORT} of ${ip}: ${messageOf(error)}`);
        },
      );
    }
    this.#isListening = true;
  }

  async #onLookUp(service: Service, exists: boolean, signal: AbortSignal): Promise<void> {
    const { clock } = this.parts.system;
    const name = serviceName(service);
    if (!exists && isHeadless(service)) this.#unserved.noteTried(name);
    if (balancerNames(service).length === 0) return;
    await settlesWithin(clock, RULES_WAIT_MS, this.#refreshBalancers(service));
    if (this.#input !== this.#applied && this.#isUnserved(name)) await this.#synced.next(clock, RULES_WAIT_MS, signal);
  }

  async #refreshBalancers(service: Service): Promise<void> {
    const name = serviceName(service);
    if (this.#applied?.ports.every((port) => port.service !== name || port.isLocal)) return;
    await Promise.all(balancerNames(service).map((hostname) => this.parts.balancers.refresh(hostname)));
  }
}
