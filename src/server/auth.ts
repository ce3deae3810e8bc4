/**
 * Who is calling, and whether they may. There is no anonymous user. If the API server cannot be asked, the caller is
 * refused.
 */
import { createHash } from "node:crypto";
import type { PeerCertificate } from "node:tls";
import * as v from "valibot";
import { HttpError } from "../http/http-error.ts";
import { conform, type Schema } from "../kube/api.ts";
import { ProblemError } from "../problems/problem.ts";
import { Slots, withDeadline } from "../system/async.ts";
import { TokenBucket } from "../system/backoff.ts";
import { messageOf } from "../system/errors.ts";
import type { NodeContext } from "./context.ts";
import { LIMITS } from "./limits.ts";
import { ReviewCache } from "./review-cache.ts";

const TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews";
const ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
const VERBS: Record<string, string> = { GET: "get", POST: "create", PUT: "update", PATCH: "patch", DELETE: "delete" };

/** By a path's first part, the subresources of the Node of which any one is enough. Every other path needs `proxy`. */
const SUBRESOURCES = new Map([
  ["pods", ["pods", "proxy"]],
  ["runningpods", ["pods", "proxy"]],
  ["healthz", ["healthz", "proxy"]],
  ["readyz", ["healthz", "proxy"]],
  ["configz", ["configz", "proxy"]],
  ["metrics", ["metrics"]],
  ["stats", ["stats"]],
  ["logs", ["log"]],
  ["checkpoint", ["checkpoint"]],
]);

const UserSchema = v.object({
  username: v.optional(v.string(), ""),
  uid: v.optional(v.string()),
  groups: v.nullish(v.array(v.string()), []),
  extra: v.nullish(v.record(v.string(), v.array(v.string()))),
});
const TokenReviewSchema = v.object({
  status: v.object({ authenticated: v.optional(v.boolean(), false), user: v.optional(UserSchema) }),
});
const AccessReviewSchema = v.object({ status: v.object({ allowed: v.boolean() }) });

export type User = v.InferOutput<typeof UserSchema>;

const digest = (text: string): string => createHash("sha256").update(text).digest("base64");

export class Auth {
  // Approvals and refusals have separate caches, so that a flood of bad callers cannot evict the good ones.
  readonly #users: ReviewCache<User>;
  readonly #badTokens: ReviewCache<true>;
  readonly #allowed: ReviewCache<true>;
  readonly #denied: ReviewCache<true>;
  readonly #underWay = new Map<string, Promise<unknown>>();
  readonly #slots = new Slots(LIMITS.reviews);
  readonly #newTokens: TokenBucket;
  readonly #complaints = new TokenBucket(1, 60_000);

  constructor(
    private readonly context: NodeContext,
    private readonly stopping: AbortSignal,
  ) {
    const { settings, system } = context;
    const cache = <T>(ttlMs: number): ReviewCache<T> => new ReviewCache(system.clock, LIMITS.cachedReviews, ttlMs);
    this.#users = cache(settings["authentication.webhook.cacheTTL"]);
    this.#badTokens = cache(settings["authentication.webhook.cacheTTL"]);
    this.#allowed = cache(settings["authorization.webhook.cacheAuthorizedTTL"]);
    this.#denied = cache(settings["authorization.webhook.cacheUnauthorizedTTL"]);
    const { burst, refillMs, meteredRefillMs } = LIMITS.newTokens;
    this.#newTokens = new TokenBucket(burst, settings.metered ? meteredRefillMs : refillMs);
  }

  /** `certificate` is one that the handshake verified against the client CA. */
  async authenticate(certificate: PeerCertificate | undefined, authorization: string | undefined): Promise<User> {
    const user = (certificate && this.#userOfCertificate(certificate)) ?? (await this.#userOfToken(authorization));
    if (!user) throw new HttpError(401, "Unauthorized");
    return user;
  }

  async authorize(user: User, method: string, firstPart: string): Promise<void> {
    const verb = VERBS[method] ?? "";
    const subresources = SUBRESOURCES.get(firstPart) ?? ["proxy"];
    const what = `user=${user.username}, verb=${verb}, resource=nodes, subresource(s)=[${subresources.join(" ")}]`;
    const { username, ...rest } = user;
    const questions = subresources.map((subresource) => {
      const resourceAttributes = {
        verb,
        version: "v1",
        resource: "nodes",
        subresource,
        name: this.context.settings.nodeName,
      };
      const spec = { user: username, ...rest, resourceAttributes };
      return { spec, key: digest(JSON.stringify(spec)) };
    });
    if (questions.some(({ key }) => this.#allowed.get(key))) return;
    for (const { spec, key } of questions.filter(({ key }) => !this.#denied.get(key))) {
      const review = await this.#review(key, ACCESS_REVIEWS, spec, AccessReviewSchema);
      if (!review) throw new HttpError(403, `Forbidden: the node could not ask the API server (${what})`);
      (review.status.allowed ? this.#allowed : this.#denied).set(key, true);
      if (review.status.allowed) return;
    }
    throw new HttpError(403, `Forbidden (${what})`);
  }

  /** A connection may outlast its certificate, so the date is checked for each request. */
  #userOfCertificate({ subject, valid_to, fingerprint256 }: PeerCertificate): User | undefined {
    const username = [subject?.CN ?? []].flat().at(-1);
    if (!username || !(this.context.nowMs() <= Date.parse(valid_to))) return undefined;
    const id = `X509SHA256=${fingerprint256.replaceAll(":", "").toLowerCase()}`;
    const groups = [subject.O ?? [], "system:authenticated"].flat();
    return { username, groups, extra: { "authentication.kubernetes.io/credential-id": [id] } };
  }

  async #userOfToken(authorization = ""): Promise<User | undefined> {
    const { settings, system } = this.context;
    const token = /^bearer +([!-~]+)$/i.exec(authorization)?.[1];
    if (!token || !settings["authentication.webhook.enabled"]) return undefined;
    const key = digest(token);
    const cached = this.#users.get(key);
    if (cached || this.#badTokens.get(key)) return cached;
    const isNew = !this.#users.knows(key) && !this.#underWay.has(key);
    if (isNew && !this.#newTokens.take(system.clock.monotonicMs())) return undefined;
    const status = (await this.#review(key, TOKEN_REVIEWS, { token }, TokenReviewSchema))?.status;
    if (status?.authenticated && status.user?.username) {
      this.#users.set(key, status.user);
      return status.user;
    }
    if (status) {
      this.#users.delete(key);
      this.#badTokens.set(key, true);
    }
    return undefined;
  }

  /** `undefined` if there was no answer. Callers with the same question share one review. */
  async #review<T>(key: string, path: string, spec: unknown, schema: Schema<T>): Promise<T | undefined> {
    const { api, system, log } = this.context;
    const late = (): Error => new Error("no answer in time");
    const reply =
      this.#underWay.get(key) ??
      withDeadline(system.clock, LIMITS.reviewMs, this.stopping, late, async (signal) => {
        const release = await this.#slots.take(signal);
        return api.call({ method: "POST", path, body: { spec } }, v.unknown(), signal).finally(release);
      }).finally(() => this.#underWay.delete(key));
    this.#underWay.set(key, reply);
    try {
      return conform(await reply, schema);
    } catch (error) {
      // The API server's words might repeat the token.
      const cause = error instanceof ProblemError ? error.problem.code : messageOf(error);
      if (this.#complaints.take(system.clock.monotonicMs()))
        log.warn("refusing a caller who cannot be reviewed", { path, cause });
      return undefined;
    }
  }
}
