/** How pods reach the API server: by the `kubernetes` Service where that can work, and else by the server's own name. */
import { isIP } from "node:net";
import { connect } from "node:tls";
import { onAbort, Topic, Wakeup, withDeadline } from "../system/async.ts";
import { handshakeBackoff } from "../system/backoff.ts";
import type { System } from "../system/system.ts";
import type { Link } from "../transport/link.ts";
import type { Session } from "../transport/session.ts";
import { canonicalIp, familyOf } from "../values/cidr.ts";
import { CURVES } from "../values/tls.ts";
import type { ApiRoute, NetworkState } from "./network-state.ts";
import { API_SERVICE } from "./service.ts";
import type { Address } from "./service-ports.ts";
import type { ServiceStore } from "./service-store.ts";

const PROBE_TIMEOUT_MS = 20_000;

function routeOf({ server, attempt, connection }: Session): ApiRoute {
  const { proxy, serverName } = attempt.config.endpoint;
  const host = server.hostname.replace(/^\[|\]$/g, "");
  const port = Number(server.port || 443);
  if (proxy) return { host, port, takesServiceIp: false };
  // With no name in the agent's own handshake, nothing on the way can be routing by one.
  const takesServiceIp = isIP(host) && !serverName ? true : undefined;
  return { host, port, ip: canonicalIp(connection.remoteAddress), takesServiceIp };
}

/**
 * Begins a handshake as a pod would, with no server name, which a balancer that routes by name fails or answers with
 * another certificate. It sends nothing and trusts nothing. It rejects if it learns nothing.
 */
export function takesServiceIp({ ip, port }: Address, serviceIp: string, signal: AbortSignal): Promise<boolean> {
  return new Promise((resolve, reject) => {
    const socket = connect({ host: ip, port, rejectUnauthorized: false, ecdhCurve: CURVES });
    let isConnected = false;
    onAbort(signal, () => socket.destroy());
    socket.on("connect", () => {
      isConnected = true;
    });
    socket.on("secureConnect", () => resolve(socket.getPeerX509Certificate()?.checkIP(serviceIp) !== undefined));
    socket.on("error", (error) => (isConnected ? resolve(false) : reject(error)));
    socket.on("close", () => resolve(false));
  });
}

interface FollowerParts {
  system: Pick<System, "clock" | "random">;
  link: Pick<Link, "current" | "connected">;
  store: ServiceStore;
  state: NetworkState;
}

export class ApiRouteFollower {
  readonly changed = new Topic();
  /** Settles when the route of the present connection has been tried. */
  #learning: Promise<unknown> = Promise.resolve();
  /** A bad link can look like a balancer that hangs up, so a stored "no" is tried again at each start. */
  #hasProbed = false;

  constructor(private readonly parts: FollowerParts) {}

  /** Where the Service leads. */
  get address(): Address | undefined {
    const { ip, port, takesServiceIp: takes } = this.parts.state.value.api ?? {};
    return ip && port && takes !== false ? { ip, port } : undefined;
  }

  /** Where the agent itself goes, unless it has a proxy. */
  get agentsIp(): string | undefined {
    return this.parts.state.value.api?.ip;
  }

  /** What takes the place of the Service's own variables. */
  async variables(): Promise<Record<string, string>> {
    await this.#learning;
    const { api } = this.parts.state.value;
    const serviceIp = this.#serviceIp();
    if (!api || (this.address && (!serviceIp || familyOf(serviceIp) === familyOf(this.address.ip)))) return {};
    const port = String(api.port);
    return { KUBERNETES_SERVICE_HOST: api.host, KUBERNETES_SERVICE_PORT: port, KUBERNETES_SERVICE_PORT_HTTPS: port };
  }

  async run(signal: AbortSignal): Promise<never> {
    const { system, link, store } = this.parts;
    const wakeup = new Wakeup();
    const backoff = handshakeBackoff(system.random, true);
    for (const topic of [link.connected, store.changed]) topic.subscribe(wakeup.ring);
    for (;;) {
      const hasLearnt = this.#learn(signal).then(
        () => true,
        () => false,
      );
      this.#learning = hasLearnt;
      await wakeup.wait(system.clock, (await hasLearnt) ? Infinity : backoff.nextMs(), signal);
    }
  }

  async #learn(signal: AbortSignal): Promise<void> {
    const { system, link, state } = this.parts;
    if (!link.current) return;
    const route = routeOf(link.current);
    const known = state.value.api;
    // A server's addresses rotate, and what stands before it stays the same.
    if (known?.ip && known.host === route.host && known.port === route.port)
      route.takesServiceIp ??= known.takesServiceIp;
    await this.#adopt(route);
    const [{ ip, port }, serviceIp] = [route, this.#serviceIp()];
    if (route.takesServiceIp || (route.takesServiceIp === false && this.#hasProbed) || !ip || !serviceIp) return;
    const late = (): Error => new Error("no answer");
    const probe = (): Promise<boolean> =>
      withDeadline(system.clock, PROBE_TIMEOUT_MS, signal, late, (own) => takesServiceIp({ ip, port }, serviceIp, own));
    const takes = (await probe()) || (await probe());
    this.#hasProbed = true;
    await this.#adopt({ ...route, takesServiceIp: takes });
  }

  async #adopt(api: ApiRoute): Promise<void> {
    if (Bun.deepEquals(api, this.parts.state.value.api)) return;
    await this.parts.state.update({ api });
    this.changed.publish();
  }

  #serviceIp(): string | undefined {
    return this.parts.store.services?.get(API_SERVICE)?.spec.clusterIPs?.[0];
  }
}
