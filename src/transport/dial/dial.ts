import { ProblemError } from "../../problems/problem.ts";
import { withDeadline } from "../../system/async.ts";
import type { Cancel, Clock } from "../../system/clock.ts";
import { formatDuration } from "../../values/duration.ts";
import { anonymous, type ConnectionConfig, type Endpoint } from "../access.ts";
import { DATE_REQUEST, explainValidity } from "../clock-diagnosis.ts";
import { OutsideValidity, proxyError } from "../dial-errors.ts";
import type { Connection, DialOptions, Network } from "../network.ts";
import { type Attempt, attemptAfter, attemptsAt, firstAttempts, hostToDial } from "./attempts.ts";
import { firstToSucceed, type Outcome } from "./staggered.ts";

/** However many attempts a dial has, and however steadily their bytes arrive. */
export const MAX_DIAL_MS = 60_000;
const DATE_PROBE_MS = 7000;

export interface DialPlan extends DialOptions {
  /** An address to try last, since the connection to it has just failed. */
  avoid?: string | undefined;
  /** Awaited before each attempt connects. What it gives is called if the attempt ends without a handshake. */
  payForHandshake?(signal: AbortSignal): Promise<Cancel>;
  /** Told of each attempt that fails with no other to take its place. */
  onFailure?(attempt: Attempt, error: unknown): void;
}

export interface Dialled {
  connection: Connection;
  attempt: Attempt & { address: string };
  tookMs: number;
}

/** Goes down the list of attempts until one connects. */
function runAttempts(
  network: Network,
  clock: Clock,
  configs: ConnectionConfig[],
  plan: DialPlan,
  signal: AbortSignal,
): Promise<Dialled> {
  const { stepTimeoutMs, time } = plan;

  async function lookUp(attempt: Attempt, own: AbortSignal): Promise<Attempt[]> {
    const { proxy } = attempt.config.endpoint;
    const host = hostToDial(attempt.config);
    const addresses = await network.resolve(host, stepTimeoutMs, own).catch((error: unknown) => {
      throw proxy ? proxyError(proxy, error) : error;
    });
    plan.onStep?.("dns", `${host} is ${addresses.join(", ")}`);
    return attemptsAt(attempt, addresses, plan.avoid);
  }

  async function connect(attempt: Dialled["attempt"], own: AbortSignal, progressed: () => void): Promise<Dialled> {
    const { config, address, smallSegments } = attempt;
    let refund = await plan.payForHandshake?.(own);
    const startedMs = clock.monotonicMs();
    const onStep: DialOptions["onStep"] = (step, detail) => {
      if (step === "tcp") {
        refund = undefined;
        progressed();
      }
      plan.onStep?.(step, detail);
    };
    try {
      const connection = await network.connect(config, { address, smallSegments, stepTimeoutMs, time, onStep }, own);
      return { connection, attempt, tookMs: clock.monotonicMs() - startedMs };
    } finally {
      refund?.();
    }
  }

  async function run(attempt: Attempt, own: AbortSignal, progressed: () => void): Promise<Outcome<Attempt, Dialled>> {
    const { address } = attempt;
    try {
      if (address === undefined) return { instead: await lookUp(attempt, own) };
      return { result: await connect({ ...attempt, address }, own, progressed) };
    } catch (error) {
      own.throwIfAborted();
      const another = attemptAfter(attempt, error);
      if (another) return { instead: [another] };
      plan.onFailure?.(attempt, error);
      throw error;
    }
  }

  const discard = (late: Dialled): void => late.connection.forceClose(new Error("another answered"));
  return firstToSucceed(clock, firstAttempts(configs, plan.smallSegments ?? false), run, discard, signal);
}

/** The server cannot be verified, so it gets no credential, and its date only chooses the words of a message. */
function unverifiedSkewMs(
  network: Network,
  clock: Clock,
  endpoint: Endpoint,
  { payForHandshake }: DialPlan,
  parent: AbortSignal,
): Promise<number> {
  const late = (): Error => new Error("no answer");
  return withDeadline(clock, DATE_PROBE_MS, parent, late, async (signal) => {
    const plan = { stepTimeoutMs: DATE_PROBE_MS, payForHandshake };
    const { connection } = await runAttempts(
      network,
      clock,
      [anonymous({ ...endpoint, insecure: true })],
      plan,
      signal,
    );
    try {
      return clock.wallMs() - Date.parse((await connection.send(DATE_REQUEST, signal)).header("date") ?? "");
    } finally {
      connection.forceClose(late());
    }
  }).catch(() => Number.NaN);
}

/** Connects to the first of `configs` that answers. */
export function dialAny(
  network: Network,
  clock: Clock,
  configs: ConnectionConfig[],
  plan: DialPlan,
  parent: AbortSignal,
): Promise<Dialled> {
  const hosts = configs.map(({ endpoint }) => endpoint.server.host).join(", ");
  const late = (): Error =>
    new ProblemError("connection-timeout", `cannot reach ${hosts}: no connection in ${formatDuration(MAX_DIAL_MS)}`);
  const failedAt = new Map<unknown, Endpoint>();
  const onFailure = (attempt: Attempt, error: unknown): void => {
    failedAt.set(error, attempt.config.endpoint);
    plan.onFailure?.(attempt, error);
  };
  return withDeadline(clock, MAX_DIAL_MS, parent, late, async (signal) => {
    try {
      return await runAttempts(network, clock, configs, { ...plan, onFailure }, signal);
    } catch (error) {
      const endpoint = failedAt.get(error);
      if (!(error instanceof OutsideValidity && endpoint)) throw error;
      const skewMs = await unverifiedSkewMs(network, clock, endpoint, plan, signal);
      throw explainValidity(error, endpoint.server.host, clock.wallMs(), skewMs);
    }
  });
}

export async function dial(
  network: Network,
  clock: Clock,
  config: ConnectionConfig,
  plan: DialPlan,
  signal: AbortSignal,
): Promise<Connection> {
  return (await dialAny(network, clock, [config], plan, signal)).connection;
}
