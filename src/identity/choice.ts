/** Which credential to use, as a pure function. credentials.ts acts on it. */
import type { Problem } from "../problems/problem.ts";

/** What the API server last said to the credential in use. */
export type CredentialVerdict = "untried" | "accepted" | "rejected";

/** A credential's latest spell of failures. An acceptance does not end it, since a server may reject only some requests. */
export interface CredentialFailure {
  sinceMs: number;
  retryAtMs: number;
  /** False if only outages have kept it from being tested. */
  wasRefused: boolean;
  /** Why its last test failed, if that is worth telling. */
  problem?: Problem | undefined;
}

export interface CredentialHistory {
  /** The candidate in use, if it has not expired. */
  active: { key: string; verdict: CredentialVerdict } | undefined;
  failures: ReadonlyMap<string, CredentialFailure>;
}

export type Choice<Candidate> =
  /** There is no candidate. */
  | { action: "none" }
  /** The one in use stays. */
  | { action: "keep"; candidate: Candidate }
  /** Nothing that works is at risk, so the first real request is its test. */
  | { action: "use"; candidate: Candidate }
  /** It replaces the one in use if it passes a test on a connection of its own. */
  | { action: "test"; candidate: Candidate };

const MIN_REST_MS = 20_000;
const MAX_REST_MS = 600_000;
/** A credential that does not fail for this long after its rest has ended its spell. */
const SPELL_GAP_MS = 300_000;

/** `candidates` are unexpired, most wanted first, and include the one in use. */
export function chooseCredential<Candidate extends { key: string }>(
  candidates: Candidate[],
  { active, failures }: CredentialHistory,
  nowMs: number,
): Choice<Candidate> {
  const activeWorks = active !== undefined && active.verdict !== "rejected";
  for (const candidate of candidates) {
    const failure = failures.get(candidate.key);
    if (candidate.key === active?.key) {
      if (activeWorks) return { action: "keep", candidate };
    } else if (!activeWorks && !failure?.wasRefused) return { action: "use", candidate };
    else if (active && nowMs >= (failure?.retryAtMs ?? 0)) return { action: "test", candidate };
  }
  // All have been refused. The link goes on trying the one in use, so that should be the most wanted.
  const [candidate] = candidates;
  if (!candidate) return { action: "none" };
  return { action: candidate.key === active?.key ? "keep" : "use", candidate };
}

/** The one back-off: a refused credential rests for a quarter of the time that it has been failing. */
export function afterFailure(
  last: CredentialFailure | undefined,
  isRefusal: boolean,
  nowMs: number,
): CredentialFailure {
  const sinceMs = last?.wasRefused && nowMs < last.retryAtMs + SPELL_GAP_MS ? last.sinceMs : nowMs;
  const restMs = Math.min(MAX_REST_MS, Math.max(MIN_REST_MS, isRefusal ? (nowMs - sinceMs) / 4 : 0));
  return { sinceMs, retryAtMs: nowMs + restMs, wasRefused: isRefusal || (last?.wasRefused ?? false) };
}
