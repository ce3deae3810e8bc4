import type { Api, Call, Schema } from "../../kube/api.ts";
import { isNotFound } from "../../kube/status-error.ts";

const VERSIONS = ["v1", "v1beta1", "v1alpha1"];

/** Calls a resource of certificates.k8s.io in the newest version that the server has of it. */
export class CertificatesApi {
  #version: string | undefined;

  constructor(private readonly api: Pick<Api, "call">) {}

  /** `callIn` gives a call whose path begins after the version. */
  async call<T>(callIn: (version: string) => Call, schema: Schema<T>, signal: AbortSignal): Promise<T> {
    let failure: unknown;
    for (const version of new Set([this.#version ?? [], VERSIONS].flat())) {
      const call = callIn(version);
      try {
        const reply = await this.api.call(
          { ...call, path: `/apis/certificates.k8s.io/${version}${call.path}` },
          schema,
          signal,
        );
        this.#version = version;
        return reply;
      } catch (error) {
        if (!isNotFound(error)) throw error;
        failure ??= error;
      }
    }
    throw failure;
  }
}
