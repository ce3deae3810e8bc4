import * as v from "valibot";
import type { Api } from "../kube/api.ts";
import type { Finding } from "../problems/checklist.ts";
import { ProblemError, problem } from "../problems/problem.ts";

interface Permission {
  verb: string;
  resource: string;
  group?: string;
  subresource?: string;
  namespace?: string;
  name?: string;
  fieldSelector?: { rawSelector: string };
}

const REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const Review = v.object({ status: v.object({ allowed: v.boolean() }) });
const CSRS = { group: "certificates.k8s.io", resource: "certificatesigningrequests" };

function verbs(names: string[], on: Omit<Permission, "verb">): Permission[] {
  return names.map((verb) => ({ verb, ...on }));
}

/** Names the permissions that are missing. */
async function missing(api: Api, wanted: Permission[], signal: AbortSignal): Promise<string> {
  const answers = await Promise.all(
    wanted.map((resourceAttributes) =>
      api.call({ method: "POST", path: REVIEWS, body: { spec: { resourceAttributes } } }, Review, signal),
    ),
  );
  return wanted
    .filter((_, at) => !answers[at]?.status.allowed)
    .map(({ verb, resource, subresource }) => `${verb} ${resource}${subresource ? `/${subresource}` : ""}`)
    .join(", ");
}

export async function checkNodePermissions(
  api: Api,
  user: string,
  name: string,
  renews: boolean,
  signal: AbortSignal,
): Promise<Finding> {
  const leases = { group: "coordination.k8s.io", resource: "leases", namespace: "kube-node-lease" };
  const vital = [
    ...verbs(["create"], { resource: "nodes" }),
    ...verbs(["get", "patch", "list", "watch"], { resource: "nodes", name }),
    ...verbs(["patch"], { resource: "nodes", subresource: "status", name }),
    ...verbs(["create"], leases),
    ...verbs(["get", "patch"], { ...leases, name }),
  ];
  const useful = [
    ...verbs(["watch"], { resource: "pods", fieldSelector: { rawSelector: `spec.nodeName=${name}` } }),
    ...verbs(["create"], { resource: "events", namespace: "default" }),
    ...(renews ? verbs(["create"], CSRS) : []),
  ];
  const approval = renews ? verbs(["create"], { ...CSRS, subresource: "selfnodeclient" }) : [];
  const [fatal, minor, unapproved] = await Promise.all(
    [vital, useful, approval].map((list) => missing(api, list, signal)),
  );
  if (fatal) {
    const remedy = user.startsWith("system:bootstrap:")
      ? "That is a bootstrap token: give its file as --bootstrap-kubeconfig, or use the token with `limpet join`."
      : undefined;
    throw new ProblemError("forbidden", `${user} is authenticated, but may not ${fatal}`, remedy);
  }
  const detail = "may keep its Node and Lease";
  if (minor) return { detail, warning: problem("forbidden", `${user} may not ${minor}`) };
  return { detail, warning: unapproved ? byHand(user, "selfnodeclient", "system:nodes") : undefined };
}

export async function checkBootstrapPermissions(api: Api, user: string, signal: AbortSignal): Promise<Finding> {
  const approval = verbs(["create"], { ...CSRS, subresource: "nodeclient" });
  const [fatal, unapproved] = await Promise.all(
    [verbs(["create", "get", "list", "watch"], CSRS), approval].map((list) => missing(api, list, signal)),
  );
  if (fatal) {
    const remedy = `Allow it: kubectl create clusterrolebinding limpet-bootstrap --clusterrole=system:node-bootstrapper --user=${user}`;
    throw new ProblemError("forbidden", `${user} is authenticated, but may not ${fatal}`, remedy);
  }
  return {
    detail: "may ask for a certificate",
    warning: unapproved ? byHand(user, "nodeclient", "system:bootstrappers") : undefined,
  };
}

function byHand(user: string, role: string, group: string): ReturnType<typeof problem> {
  return problem(
    "csr-pending",
    `certificate requests by ${user} are not approved automatically`,
    `Approve each by hand, or run: kubectl create clusterrolebinding approve-${role} --group=${group} ` +
      `--clusterrole=system:certificates.k8s.io:certificatesigningrequests:${role}`,
  );
}
