/** The API servers of one cluster: the kubeconfig's and those of `--api-servers`. It knows which to try first. */
import { proxyFromEnvironment } from "../../config/proxy-settings.ts";
import type { Clock } from "../../system/clock.ts";
import type { ConnectionConfig, Endpoint } from "../access.ts";

export interface EndpointFailure {
  atMs: number;
  message: string;
}

export class Endpoints {
  /** By URL, the longest ago first. An endpoint is never probed, so a failure stands until it is next used. */
  readonly #failures = new Map<string, EndpointFailure>();
  readonly #configs = new WeakMap<ConnectionConfig, ConnectionConfig[]>();
  #lastUsed: string | undefined;

  constructor(
    private readonly further: URL[],
    private readonly env: Record<string, string | undefined>,
    private readonly clock: Clock,
  ) {}

  get areSeveral(): boolean {
    return this.further.length > 0;
  }

  /** The kubeconfig's server, and then the others. */
  servers(first: URL): URL[] {
    return [...new Map([first, ...this.further].map((server) => [server.href, server])).values()];
  }

  /** The same credential for each endpoint. Each of the results stands for its own endpoint alone. */
  each(config: ConnectionConfig): ConnectionConfig[] {
    const known = this.#configs.get(config);
    if (known) return known;
    const all = this.servers(config.endpoint.server).map((server) => ({
      ...config,
      endpoint: { ...config.endpoint, server, proxy: this.#proxyFor(server, config.endpoint) },
    }));
    this.#configs.set(config, all);
    for (const one of all) this.#configs.set(one, [one]);
    return all;
  }

  /** The one last used comes first, and then those that have not failed, or not for the longest. */
  inOrder(config: ConnectionConfig, suspect: URL | undefined): ConnectionConfig[] {
    const failed = [...this.#failures.keys()];
    const rank = ({ endpoint: { server } }: ConnectionConfig): number => {
      if (server.href === suspect?.href) return failed.length;
      if (this.#failures.has(server.href)) return failed.indexOf(server.href);
      return server.href === this.#lastUsed ? -2 : -1;
    };
    return this.each(config).toSorted((a, b) => rank(a) - rank(b));
  }

  use(server: URL): void {
    this.#lastUsed = server.href;
    this.#failures.delete(server.href);
  }

  fail(server: URL, message: string): void {
    this.#failures.delete(server.href);
    this.#failures.set(server.href, { atMs: this.clock.monotonicMs(), message });
  }

  failureOf(server: URL): EndpointFailure | undefined {
    return this.#failures.get(server.href);
  }

  /** The kubeconfig's `proxy-url` is for every endpoint. The environment's proxy may exempt some. */
  #proxyFor(server: URL, first: Endpoint): URL | undefined {
    const isFromEnvironment = first.proxy?.href === proxyFromEnvironment(first.server, this.env)?.href;
    return isFromEnvironment ? proxyFromEnvironment(server, this.env) : first.proxy;
  }
}
