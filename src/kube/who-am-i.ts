import * as v from "valibot";
import { ProblemError } from "../problems/problem.ts";
import { NODE_USER_PREFIX } from "../values/names.ts";
import type { Api } from "./api.ts";

const Review = v.object({
  status: v.object({ userInfo: v.object({ username: v.string(), groups: v.optional(v.array(v.string()), []) }) }),
});

export type UserInfo = v.InferOutput<typeof Review>["status"]["userInfo"];

const TIMEOUT_MS = 15_000;

/** Who the API server takes the credential for. It stores nothing. */
export async function whoAmI(api: Api, signal: AbortSignal): Promise<UserInfo> {
  const body = { apiVersion: "authentication.k8s.io/v1", kind: "SelfSubjectReview" };
  const path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
  return (await api.call({ method: "POST", path, body, timeoutMs: TIMEOUT_MS }, Review, signal)).status.userInfo;
}

/** The problem, if `user` is a node and not this one. */
export function nameMismatch(user: string | undefined, nodeName: string): ProblemError | undefined {
  if (!user?.startsWith(NODE_USER_PREFIX) || user === NODE_USER_PREFIX + nodeName) return undefined;
  const other = user.slice(NODE_USER_PREFIX.length);
  const rename =
    other === other.toLowerCase() ? `Run with --hostname-override=${other}, or get` : "Node names are lower case: get";
  return new ProblemError(
    "node-name-mismatch",
    `the credential is for ${user}, but this node is named ${nodeName}`,
    `${rename} a credential for ${NODE_USER_PREFIX}${nodeName} with: limpet join`,
  );
}
