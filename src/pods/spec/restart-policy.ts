/** When a container is restarted, unless one of its rules applies: by its own policy, else by its pod's. */
import type { Container, Pod } from "./pod.ts";
import { isSidecar } from "./traits.ts";

export function restartPolicyOf({ spec }: Pod, container: Container): string {
  return container.restartPolicy || spec.restartPolicy;
}

export function neverRestarts(pod: Pod, container: Container): boolean {
  return restartPolicyOf(pod, container) === "Never" && !container.restartPolicyRules?.length;
}

/**
 * The policy for what befalls the whole pod, such as a reboot. Where containers differ it is OnFailure, under which the
 * pod goes on and each exit is judged by itself.
 */
export function podRestartPolicy(pod: Pod): string {
  const containers = [...(pod.spec.initContainers ?? []).filter((each) => !isSidecar(each)), ...pod.spec.containers];
  const policies = containers.map((each) =>
    each.restartPolicyRules?.length ? "OnFailure" : restartPolicyOf(pod, each),
  );
  const [first = pod.spec.restartPolicy] = policies;
  return policies.every((policy) => policy === first) ? first : "OnFailure";
}
