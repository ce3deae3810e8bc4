/** A device's requests to the gateway, through the API server's proxy. */
import { type KeyObject, sign } from "node:crypto";
import type { Duplex } from "node:stream";
import { Api, type Call } from "../../kube/api.ts";
import { path } from "../../kube/paths.ts";
import { hasStatus, StatusError } from "../../kube/status-error.ts";
import { type Problem, problem } from "../../problems/problem.ts";
import type { Clock } from "../../system/clock.ts";
import { messageOf } from "../../system/errors.ts";
import { type Channel, UpgradeRefused } from "../../transport/channel.ts";
import type { Link } from "../../transport/link.ts";
import { formatService, type ServicePort } from "../../values/service.ts";
import {
  type Action,
  ChallengeSchema,
  HEADERS,
  REFUSALS,
  type Route,
  RouteSchema,
  signedText,
  UPGRADE,
} from "../protocol.ts";

type Headers = Partial<Record<keyof typeof HEADERS, string>>;

const CHECK_MS = 10_000;
/**
 * When a whole fleet returns at once, requests queue at the API server. A device that gave up sooner would waste its
 * place, and then sit out a longer pause. A nonce lasts a minute.
 */
export const OPEN_MS = 50_000;
/** A ticket is worth nothing for longer than this. */
const TUNNEL_MS = 30_000;

const MAX_MISDIRECTED = 12;

const isMisdirected = (error: unknown): boolean =>
  hasStatus(error, REFUSALS.misdirected) || (error instanceof UpgradeRefused && error.status === REFUSALS.misdirected);

/** With several gateways behind one Service, the API server picks one at random for each request. */
async function untilRightGateway<T>(request: () => Promise<T>): Promise<T> {
  for (let tries = 1; ; tries++) {
    try {
      return await request();
    } catch (error) {
      if (!isMisdirected(error) || tries === MAX_MISDIRECTED) throw error;
    }
  }
}

export class GatewayRequests {
  constructor(
    readonly service: ServicePort,
    private readonly node: string,
    private readonly link: Pick<Link, "relay" | "upgrade">,
    private readonly clock: Clock,
  ) {}

  challenge(signal: AbortSignal, timeoutMs = CHECK_MS): Promise<{ nonce: string }> {
    const call = { ...this.#call("challenge"), timeoutMs };
    return untilRightGateway(() => this.#api({}).call(call, ChallengeSchema, signal));
  }

  /** Opens the stream, which lasts until the signal aborts. */
  async wait(key: KeyObject, headers: Headers, signal: AbortSignal): Promise<AsyncGenerator<string>> {
    return untilRightGateway(async () => {
      const api = this.#api({ ...headers, ...(await this.#proof("wait", key, signal)) });
      return api.watch(this.#call("wait"), "watch", signal);
    });
  }

  async answer(ticket: string, signal: AbortSignal): Promise<void> {
    const api = this.#api({ node: this.node, ticket });
    await untilRightGateway(() => api.write({ ...this.#call("answer"), accept: "application/json" }, signal));
  }

  /** Has the gateway dial this node as the API server would. */
  check(key: KeyObject, signal: AbortSignal): Promise<Route> {
    return untilRightGateway(async () =>
      this.#api(await this.#proof("check", key, signal)).call(this.#call("check"), RouteSchema, signal),
    );
  }

  /** Without a ticket, the gateway closes the tunnel at once. `signal` ends only the wait for it. */
  tunnel(ticket: string | undefined, signal: AbortSignal): Promise<Duplex> {
    const headers = { ...named({ node: this.node, ticket }), upgrade: UPGRADE };
    const { path } = this.#call(ticket ? "tunnel" : "probe");
    return untilRightGateway(() =>
      this.link.upgrade({ method: "GET", path, headers, kind: "call" }, TUNNEL_MS, signal),
    );
  }

  /** What a failed request means, with the remedy for whoever refused it. */
  problemOf(error: unknown): Problem {
    const { namespace, name, port } = this.service;
    const cause =
      error instanceof StatusError ? error.message.replace(/^.*?the API server answered /, "") : messageOf(error);
    const message = `logs and exec cannot come through the gateway ${formatService(this.service)}: ${cause}`;
    if (isMisdirected(error)) {
      return problem(
        "gateway-unavailable",
        message,
        "Run only one gateway behind the Service, on the node that it advertises.",
      );
    }
    const remedies: [status: number, remedy: string][] = [
      [
        403,
        `Let this node get services/proxy for ${name}:${port} in ${namespace}, as \`limpet gateway manifest\` does.`,
      ],
      [REFUSALS.unproven, "Check that the gateway can watch Nodes, and that no other device has this node's name."],
      [REFUSALS.noPort, "Look at the gateway's log. If it has no free port, widen its --port-range."],
      [
        REFUSALS.unreachable,
        "Check that the agent here has --gateway, and that the gateway's --advertise-address leads to its host.",
      ],
    ];
    const remedy =
      error instanceof UpgradeRefused
        ? "Let any balancer before the API server pass an HTTP/1.1 Upgrade, as kubectl exec needs it to."
        : remedies.find(([status]) => hasStatus(error, status))?.[1];
    return problem("gateway-unavailable", message, remedy);
  }

  async #proof(action: Action, key: KeyObject, signal: AbortSignal): Promise<Headers> {
    const { nonce } = await this.challenge(signal, action === "wait" ? OPEN_MS : CHECK_MS);
    const signature = sign("sha256", signedText(action, this.node, nonce), key).toString("base64");
    return { node: this.node, nonce, signature };
  }

  #call(action: Action): Call {
    const { namespace, name, port } = this.service;
    return {
      method: "GET",
      path: `${path`/api/v1/namespaces/${namespace}/services/${name}`}:${port}/proxy/v1/${action}`,
    };
  }

  #api(headers: Headers): Api {
    const send: Channel["send"] = (request, signal) =>
      this.link.relay({ ...request, headers: { ...request.headers, ...named(headers) } }, signal);
    return new Api({ send }, this.clock);
  }
}

function named(headers: Headers): Record<string, string> {
  const names = Object.keys(HEADERS) as (keyof typeof HEADERS)[];
  return Object.fromEntries(names.flatMap((name) => (headers[name] ? [[HEADERS[name], headers[name]]] : [])));
}
