import { createHash, type KeyObject } from "node:crypto";
import * as v from "valibot";
import type { Api } from "../../kube/api.ts";
import { Informer } from "../../kube/informer.ts";
import { ConditionSchema, MetadataSchema } from "../../kube/objects.ts";
import { hasStatus } from "../../kube/status-error.ts";
import { type Pair, pairOf, parseCertificates } from "../../pki/pem.ts";
import { nodeSigningRequest, publicKeyDer } from "../../pki/signing-request.ts";
import { type Problem, ProblemError, problem, problemOf } from "../../problems/problem.ts";
import { onAbort, scoped } from "../../system/async.ts";
import { reasonOf } from "../../system/errors.ts";
import type { System } from "../../system/system.ts";

export const CSRS = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

export interface Signer {
  signerName: string;
  usages: string[];
}

export const CLIENT_SIGNER: Signer = {
  signerName: "kubernetes.io/kube-apiserver-client-kubelet",
  usages: ["digital signature", "client auth"],
};

/** Automatic approval takes a moment, so a pending request is reported only after this long. */
const PATIENCE_MS = 2000;

const CsrSchema = v.object({
  metadata: MetadataSchema,
  status: v.optional(
    v.object({ certificate: v.optional(v.string()), conditions: v.optional(v.array(ConditionSchema), []) }),
    {},
  ),
});
type Csr = v.InferOutput<typeof CsrSchema>;

export interface CertificateRequest {
  key: KeyObject;
  nodeName: string;
  /** Which credential asks. Approval depends on that, so it is part of the request's name. */
  via: string;
  signer: Signer;
  extensions?: Buffer[] | undefined;
}

/** The request ended without a certificate. The next one needs a new key, and so a new name. */
export class RequestEnded extends ProblemError {
  constructor(
    message: string,
    readonly deleted = false,
  ) {
    super("csr-denied", message);
  }
}

/** The name follows from the key, so a retry or a restart finds its own request and makes no second one. */
export function csrName({ key, nodeName, via }: CertificateRequest): string {
  const digest = createHash("sha256").update(publicKeyDer(key)).update(via).digest("hex").slice(0, 16);
  return `limpet-${nodeName.slice(0, 200).replace(/[-.]+$/, "")}-${digest}`;
}

export function csrObject(certificateRequest: CertificateRequest): unknown {
  const request = btoa(
    nodeSigningRequest(certificateRequest.key, certificateRequest.nodeName, certificateRequest.extensions),
  );
  return { metadata: { name: csrName(certificateRequest) }, spec: { request, ...certificateRequest.signer } };
}

function conditionOf(csr: Csr, ...types: string[]): Csr["status"]["conditions"][number] | undefined {
  return csr.status.conditions.find(({ type, status }) => types.includes(type) && status === "True");
}

/** The pair, if it has been issued. Throws if it never will be. */
function outcomeOf(csr: Csr, key: KeyObject): Pair | undefined {
  const { name } = csr.metadata;
  const refusal = conditionOf(csr, "Denied", "Failed");
  if (refusal) {
    const how = refusal.type === "Denied" ? "was denied" : "failed";
    throw new RequestEnded(
      `the certificate request ${name} ${how}: ${refusal.message || refusal.reason || "no reason given"}`,
    );
  }
  if (!conditionOf(csr, "Approved") || !csr.status.certificate) return undefined;
  try {
    return pairOf(parseCertificates(Buffer.from(csr.status.certificate, "base64")), key);
  } catch (error) {
    throw new RequestEnded(`the answer to the certificate request ${name} is unusable: ${reasonOf(error)}`);
  }
}

function waitingProblem(csr: Csr): Problem {
  const { name } = csr.metadata;
  if (!conditionOf(csr, "Approved")) {
    return problem(
      "csr-pending",
      `the certificate request ${name} awaits approval`,
      `Approve it: kubectl certificate approve ${name}`,
    );
  }
  const remedy = "Check that kube-controller-manager runs with --cluster-signing-cert-file.";
  return problem("csr-pending", `the certificate request ${name} is approved, and not yet signed`, remedy);
}

/** Asks for a certificate, or resumes asking, and waits for as long as it takes. `onWaiting` is told what holds it up. */
export async function requestCertificate(
  api: Api,
  system: Pick<System, "clock" | "random">,
  certificateRequest: CertificateRequest,
  onWaiting: (problem: Problem) => void,
  parent: AbortSignal,
): Promise<Pair> {
  const name = csrName(certificateRequest);
  let csr = await api
    .call({ method: "POST", path: CSRS, body: csrObject(certificateRequest) }, CsrSchema, parent)
    .catch((error: unknown) => {
      if (!hasStatus(error, 409)) throw error;
      return api.call({ method: "GET", path: `${CSRS}/${name}` }, CsrSchema, parent);
    });
  const { uid, resourceVersion } = csr.metadata;
  const issued = outcomeOf(csr, certificateRequest.key);
  if (issued) return issued;

  return scoped(parent, (signal) => {
    const { promise, resolve, reject } = Promise.withResolvers<Pair>();
    let patient = true;
    const tell = (): void => {
      patient = false;
      onWaiting(waitingProblem(csr));
    };
    onAbort(signal, system.clock.after(PATIENCE_MS, tell));
    const see = (latest: Csr | undefined): void => {
      try {
        if (latest?.metadata.uid !== uid) throw new RequestEnded(`the certificate request ${name} was deleted`, true);
        csr = latest;
        const pair = outcomeOf(csr, certificateRequest.key);
        if (pair) resolve(pair);
        else if (!patient && !conditionOf(csr, "Approved")) tell();
        else if (!patient) onAbort(signal, system.clock.after(PATIENCE_MS, tell));
      } catch (error) {
        reject(error);
      }
    };
    new Informer<Csr>(api, system, {
      path: CSRS,
      fieldSelector: `metadata.name=${name}`,
      schema: CsrSchema,
      notOlderThan: resourceVersion,
      onList: (items) => see(items[0]),
      onEvent: (type, item) => see(type === "DELETED" ? undefined : item),
      onHealth(error): void {
        if (hasStatus(error, 401, 403)) reject(error);
        else if (!patient) onWaiting(error ? problemOf(error) : waitingProblem(csr));
      },
    })
      .run(signal)
      .catch(reject);
    return promise;
  });
}
