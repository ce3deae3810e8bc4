import { type Certificate, oid } from "./certificate.ts";

const ANY_POLICY = oid("2.5.29.32.0");

/**
 * RFC 5280, section 6.1, for a verifier that takes any policy: where a CA demands that a policy run through the whole
 * chain, one must. `chain` starts below the trusted CA, and ends with the peer's own certificate.
 */
export function meetsPolicyConstraints(chain: Certificate[]): boolean {
  let policies = [ANY_POLICY];
  let [untilRequired, untilNoMapping, untilNoAny] = [Infinity, Infinity, Infinity];
  for (const certificate of chain) {
    const isCa = certificate !== chain.at(-1);
    const step = isCa && certificate.subject.equals(certificate.issuer) ? 0 : 1;
    const inherited = certificate.policies.includes(ANY_POLICY) && (untilNoAny > 0 || step === 0) ? policies : [];
    const stated = certificate.policies.filter(
      (it) => it !== ANY_POLICY && [it, ANY_POLICY].some((one) => policies.includes(one)),
    );
    const valid = [...new Set([...stated, ...inherited])];

    const mappings = isCa ? certificate.policyMappings : [];
    if (mappings.some(({ from, to }) => from === ANY_POLICY || to === ANY_POLICY)) return false;
    const mapped = mappings.filter(({ from }) => untilNoMapping > 0 && valid.includes(from)).map(({ to }) => to);
    policies = [...valid.filter((it) => !mappings.some(({ from }) => from === it)), ...mapped];

    untilRequired = Math.min(untilRequired - step, certificate.requirePolicyAfter);
    untilNoMapping = Math.min(untilNoMapping - step, certificate.inhibitMappingAfter);
    untilNoAny = Math.min(untilNoAny - step, certificate.inhibitAnyPolicyAfter);
  }
  return untilRequired > 0 || policies.length > 0;
}
