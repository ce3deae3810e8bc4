/** The one rule for the Node's addresses, which pods' addresses, probes and variables follow. */
import { isIP } from "node:net";
import type { KubeconfigFile } from "../identity/sources/kubeconfig-file.ts";
import type { Node } from "../kube/objects.ts";
import { type Problem, problem } from "../problems/problem.ts";
import type { Machine } from "../system/machine.ts";
import { isReachable } from "../system/routes.ts";
import type { Link } from "../transport/link.ts";

export interface RouteToServer {
  link: Link;
  kubeconfig: KubeconfigFile;
}

/** As Go prints it, so that it compares equal to what others write. */
function canonical(ip: string): string {
  const bare = ip.replace(/^::ffff:(?=\d+\.)|%.*$/g, "");
  return isIP(bare) === 6 ? new URL(`http://[${bare}]`).hostname.slice(1, -1) : bare;
}

/** As for the kubelet, `0.0.0.0` and `::` ask for the device's address of that family. */
export function isUnspecified(ip: string): boolean {
  return ["0.0.0.0", "::"].includes(canonical(ip));
}

/** The kubelet refuses an address that no interface has. limpet reports it all the same, since it may be a NAT's. */
export function nodeIpProblem(given: string[], machine: Pick<Machine, "addresses">): Problem | undefined {
  const isOwn = (ip: string): boolean => machine.addresses().map(canonical).includes(canonical(ip));
  const missing = given.filter((ip) => !isUnspecified(ip) && !isOwn(ip));
  if (missing.length === 0) return undefined;
  const message = `--node-ip gives ${missing.join(" and ")}, which no interface that is up has, so the cluster may not reach this device`;
  return problem("node-ip-not-found", message);
}

/** Those that a cloud controller has given the Node: the first internal one, and the first of the other family. */
export function cloudAddresses(node: Node | undefined): string[] | undefined {
  const ofType = (wanted: string): string[] =>
    node?.status.addresses.flatMap(({ type, address }) => (type === wanted ? address : [])) ?? [];
  const [first, ...rest] = [...ofType("InternalIP"), ...ofType("ExternalIP")];
  return first ? [first, ...rest.filter((ip) => isIP(ip) !== isIP(first)).slice(0, 1)] : undefined;
}

/** Those that are set. Otherwise that of the route to the API server or, if that is loopback or absent, the default route's. */
export class NodeAddresses {
  /** The local end of the latest connection, or of the route that one would take. */
  #towardsServer: string | undefined;
  #byDefault: string[] = [];

  constructor(
    private readonly given: string[],
    private readonly machine: Machine,
    private readonly route: RouteToServer,
  ) {}

  /** Empty if the device has no address that another could reach. */
  current(): string[] {
    const local = this.route.link.current?.connection.localAddress;
    if (local) this.#towardsServer = canonical(local);
    const found = [this.#towardsServer ?? [], this.#byDefault].flat().filter(isReachable);
    const chosen = this.given.flatMap((ip) =>
      isUnspecified(ip) ? (found.find((it) => isIP(it) === isIP(ip)) ?? []) : canonical(ip),
    );
    return chosen.length > 0 ? chosen : found.slice(0, 1);
  }

  /** Reads the routes, unless the settings or the connection say all. */
  async refresh(): Promise<void> {
    const { given, machine, route } = this;
    const local = route.link.current?.connection.localAddress;
    if (!given.some(isUnspecified) && (given.length > 0 || (local && isReachable(canonical(local))))) return;
    if (!local) {
      const endpoint = (await route.kubeconfig.load().catch(() => undefined))?.endpoint;
      const host = (endpoint?.proxy ?? endpoint?.server)?.hostname.replace(/^\[|\]$/g, "") ?? "";
      // A name cannot be looked up offline, so then the last connection's address stands.
      const routed = isIP(host) ? await machine.addressTowards(host) : undefined;
      if (routed) this.#towardsServer = canonical(routed);
    }
    const found = await machine.defaultAddresses();
    // A link that is down for a while does not take the Node's address away.
    if (found.length > 0) this.#byDefault = found;
  }
}
