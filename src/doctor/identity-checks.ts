import type { Client } from "../identity/client.ts";
import type { NodeClient } from "../identity/node-client.ts";
import { clockProblem, expiryProblem } from "../identity/problems.ts";
import { Api } from "../kube/api.ts";
import { hasStatus } from "../kube/status-error.ts";
import { nameMismatch, whoAmI } from "../kube/who-am-i.ts";
import { type Finding, skip } from "../problems/checklist.ts";
import { hasCode, ProblemError, problem } from "../problems/problem.ts";
import { abortable } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { anonymous, type ConnectionConfig } from "../transport/access.ts";
import type { Link } from "../transport/link.ts";
import { NODE_USER_PREFIX } from "../values/names.ts";
import { formatTime } from "../values/time.ts";
import { checkBootstrapPermissions, checkNodePermissions } from "./permissions.ts";

const EXPIRY_WARNING_MS = 86_400_000;
const UNKNOWN_USER = "the credential's user";

/** Credential, clock, authentication and permissions: of the node, or of the bootstrap credential while it has none. */
export class IdentityChecks {
  #client: Client;
  #user: Promise<string> | undefined;

  constructor(
    private readonly node: NodeClient,
    private readonly nodeName: string,
    private readonly clock: Clock,
    private readonly lifetime: AbortSignal,
  ) {
    this.#client = node;
  }

  get bootstrapping(): boolean {
    return this.#client !== this.node;
  }

  get api(): Api {
    return new Api(this.#client.link, this.clock);
  }

  target(): { link: Link; access: ConnectionConfig } {
    const { link } = this.#client;
    const { active, available } = this.#client.credentials;
    if (!available.kubeconfig) throw this.#client.credentials.whyNone();
    return { link, access: active?.config ?? anonymous(available.kubeconfig.endpoint) };
  }

  /** After `--write` has got a certificate. */
  becomeNode(): void {
    this.#client = this.node;
  }

  async credential(signal: AbortSignal): Promise<Finding> {
    const { credentials } = this.node;
    const { bootstrap } = this.node.files;
    await abortable(credentials.refresh(), signal);
    if (credentials.active) {
      const { subject, location, expiresMs } = credentials.active.credential;
      const detail = `${subject ?? "a token"} from ${location}${expiresMs ? `, until ${formatTime(expiresMs)}` : ""}`;
      return { detail, warning: credentials.problems()[0] ?? expiryProblem(this.node, EXPIRY_WARNING_MS) };
    }
    const whyNone = credentials.whyNone();
    if (hasCode(whyNone, "clock-wrong")) return skip("its dates cannot be judged by this clock");
    if (!bootstrap || !(await bootstrap.load())) throw whyNone;
    this.#client = this.node.openBootstrap(this.lifetime);
    await this.#client.credentials.current(signal);
    const { code, message } = credentials.whyNone().problem;
    const warning = problem(
      code,
      message,
      "None is needed: the agent will get a certificate with the bootstrap credential.",
    );
    return {
      detail: `none yet; the bootstrap credential is in ${bootstrap.path}`,
      warning: code === "credential-missing" ? undefined : warning,
    };
  }

  async checkClock(): Promise<Finding> {
    // Even an error reply carries the date. The authentication check reports the error.
    await this.#whoAmI().catch(() => {});
    if (this.node.time.skewMs() === undefined) return skip("the API server gave no date");
    const found = clockProblem(this.node);
    return { detail: found?.message ?? "agrees with the API server's", warning: found };
  }

  async authentication(): Promise<Finding> {
    const user = await this.#whoAmI().catch((error: unknown) => {
      const { server } = this.target().access.endpoint;
      if (server.protocol === "http:" && hasStatus(error, 400) && !error.fromApiServer) {
        const remedy = `Write the kubeconfig's server as https://${server.host}`;
        throw new ProblemError("tls-failed", `${server.host} does not take plain HTTP`, remedy);
      }
      if (!hasStatus(error, 401)) throw error;
      if (!this.#client.credentials.active) throw this.#client.credentials.whyNone();
      const { location, subject, pair } = this.#client.credentials.active.credential;
      const what = `${pair ? "certificate" : "token"}${subject ? ` of ${subject}` : ""}`;
      throw new ProblemError("credential-rejected", `the API server rejects the ${what} from ${location} (401)`);
    });
    const mismatch = this.bootstrapping ? undefined : nameMismatch(user, this.nodeName);
    if (mismatch) throw mismatch;
    if (this.bootstrapping || user === UNKNOWN_USER || user.startsWith(NODE_USER_PREFIX)) return { detail: user };
    return { detail: user, warning: problem("not-a-node", `the credential is for ${user}, which is no node`) };
  }

  async permissions(signal: AbortSignal): Promise<Finding> {
    const { sources, credentials } = this.node;
    const user = await this.#whoAmI();
    const renews =
      credentials.active !== undefined && Number.isFinite(sources.renewAtMs(credentials.active.credential));
    try {
      if (this.bootstrapping) return await checkBootstrapPermissions(this.api, user, signal);
      return await checkNodePermissions(this.api, user, this.nodeName, renews, signal);
    } catch (error) {
      // Anyone may review their own access. If that is refused, the server's URL probably has a wrong path.
      const { origin, pathname } = this.target().access.endpoint.server;
      if (pathname === "/" || !hasStatus(error, 403, 404)) throw error;
      const remedy = `Unless a proxy needs that path, write the kubeconfig's server as ${origin}`;
      throw new ProblemError("request-refused", `${origin} has no Kubernetes API under ${pathname}`, remedy);
    }
  }

  /** A cluster that is older than SelfSubjectReview, or forbids it, has still authenticated the request. */
  #whoAmI(): Promise<string> {
    this.#user ??= whoAmI(this.api, this.lifetime).then(
      ({ username }) => username,
      (error: unknown) => {
        if (!hasStatus(error, 403, 404) || !error.fromApiServer) throw error;
        return this.#client.credentials.active?.credential.subject ?? UNKNOWN_USER;
      },
    );
    return this.#user;
  }
}
