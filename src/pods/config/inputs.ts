import { abortable, withDeadline } from "../../system/async.ts";
import type { PodState } from "../managed-pod.ts";
import type { Content } from "../spec/environment.ts";
import { environmentReferences, type Reference } from "../spec/traits.ts";

/** How long a pod waits for a fresh copy of something that it has an older copy of. */
const PATIENCE_MS = 5000;
const MAX_AGE_MS = 5000;

export function keyOfReference({ kind, name }: Reference): string {
  return `${kind}/${name}`;
}

/** What one pod takes from the cluster: fresh while the API server answers, and from its record while it does not. */
export class Inputs {
  constructor(private readonly state: PodState) {}

  /** Null for an optional object that does not exist. */
  async read(reference: Reference, signal: AbortSignal): Promise<Content | null> {
    const { record, context, pod } = this.state;
    const key = keyOfReference(reference);
    const what = `${reference.kind.toLowerCase()} "${reference.name}"`;
    const content = await this.#freshOr(record.objects[key], what, signal, (scope) =>
      context.objectCache.read(pod.metadata.namespace, reference, record.objects[key], this.#sinceMs(), scope),
    );
    // The last copy of a required object is kept, since the pod is still running with it.
    if (!content && !reference.optional) throw new Error(`${what} not found`);
    record.objects[key] = content;
    return content;
  }

  async services(signal: AbortSignal): Promise<Record<string, string>> {
    const { record, context, pod } = this.state;
    // A static pod must start whatever becomes of the API server.
    const held = record.services ?? (record.manifest ? {} : undefined);
    record.services = await this.#freshOr(held, "the Services", signal, () =>
      context.objects.serviceVariables(pod.metadata.namespace, pod.spec.enableServiceLinks ?? true, this.#sinceMs()),
    );
    return record.services;
  }

  async runtimeHandler(signal: AbortSignal): Promise<string | undefined> {
    const { record, context, pod } = this.state;
    const name = pod.spec.runtimeClassName;
    if (!name) return undefined;
    record.runtimeHandler ??= await this.#freshOr(undefined, `RuntimeClass "${name}"`, signal, (scope) =>
      context.objects.runtimeHandler(name, scope),
    );
    return record.runtimeHandler;
  }

  /** Those that can be read. They are never stored: offline there is nothing to pull from. */
  async pullSecrets(signal: AbortSignal): Promise<Content[]> {
    const { context, pod, record } = this.state;
    const secrets: Content[] = [];
    for (const { name } of pod.spec.imagePullSecrets ?? []) {
      if (!name) continue;
      const reference = { kind: "Secret", name } as const;
      const held = record.objects[keyOfReference(reference)];
      const content = await this.#freshOr(held, name, signal, (scope) =>
        context.objectCache.read(pod.metadata.namespace, reference, held, this.#sinceMs(), scope),
      ).catch(() => signal.throwIfAborted());
      if (content) secrets.push(content);
      else
        this.state.tell(
          "Warning",
          "FailedToRetrieveImagePullSecret",
          `Unable to retrieve the image pull secret ${name}`,
        );
    }
    return secrets;
  }

  /** Gets what the record lacks for starting containers, so that it is whole before it is needed. Says whether it is. */
  async stockUp(signal: AbortSignal): Promise<boolean> {
    const { record, pod } = this.state;
    const missing = environmentReferences(pod).filter((each) => record.objects[keyOfReference(each)] === undefined);
    const results = await Promise.allSettled([
      record.services ?? this.services(signal),
      this.runtimeHandler(signal),
      ...missing.map((reference) => this.read(reference, signal)),
    ]);
    return results.every(({ status }) => status === "fulfilled");
  }

  /** An answer from before the pod arrived could lack what was created just ahead of it. */
  #sinceMs(): number {
    return Math.max(this.state.createdAtMs, this.state.context.system.clock.monotonicMs() - MAX_AGE_MS);
  }

  async #freshOr<T>(
    held: T | undefined,
    what: string,
    signal: AbortSignal,
    ask: (signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    const unreachable = (): Error => new Error(`cannot get ${what}: the API server does not answer`);
    try {
      if (!this.state.online) throw unreachable();
      // With no older copy, it waits for as long as the answer keeps arriving.
      if (held === undefined) return await abortable(ask(signal), signal);
      return await withDeadline(this.state.context.system.clock, PATIENCE_MS, signal, unreachable, ask);
    } catch (error) {
      if (held === undefined || signal.aborted) throw error;
      return held;
    }
  }
}
