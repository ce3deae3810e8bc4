import { CHECK_TIMEOUT_MS, type Finding } from "../problems/checklist.ts";
import { ProblemError, problem } from "../problems/problem.ts";
import type { Clock } from "../system/clock.ts";
import { messageOf } from "../system/errors.ts";
import type { ConnectionConfig } from "../transport/access.ts";
import { DATE_REQUEST } from "../transport/clock-diagnosis.ts";
import type { Link } from "../transport/link.ts";
import { formatDuration } from "../values/duration.ts";
import { formatServer } from "../values/url.ts";

/** Tries every API server at once. The checks that follow use one that works, or find the cause if none does. */
export async function checkEndpoints(
  { link, access }: { link: Link; access: ConnectionConfig },
  clock: Clock,
  signal: AbortSignal,
): Promise<Finding> {
  async function tryOne(one: ConnectionConfig): Promise<{ line: string; works: boolean }> {
    const { server } = one.endpoint;
    const startedMs = clock.monotonicMs();
    try {
      const { status } = await link.tryOut(one, CHECK_TIMEOUT_MS - 1000, signal, (session, own) =>
        session.send(DATE_REQUEST, own),
      );
      if (status >= 500) throw new ProblemError("server-error", `it answered ${status}`);
      return {
        line: `${formatServer(server)} answers in ${formatDuration(clock.monotonicMs() - startedMs)}`,
        works: true,
      };
    } catch (error) {
      link.endpoints.fail(server, messageOf(error));
      return { line: `${formatServer(server)} fails: ${messageOf(error)}`, works: false };
    }
  }
  const results = await Promise.all(link.endpoints.each(access).map(tryOne));
  const detail = results.map(({ line }) => line).join("; ");
  return { detail, warning: results.every(({ works }) => works) ? undefined : problem("endpoint-down", detail) };
}
