/** Serves pods' statistics on the read-only port. */
import type { statsPages } from "../../server/monitoring/monitoring.ts";
import type { Contribution, Core, Services } from "../feature.ts";

export async function start({ settings, system, facts }: Core, { pods, runtime }: Services): Promise<Contribution> {
  if (!pods || !runtime) return {};
  let pages: Promise<ReturnType<typeof statsPages>> | undefined;
  const stats: Services["stats"] = async (name, call) => {
    pages ??= import("../../server/monitoring/monitoring.ts").then((it) =>
      it.statsPages({ settings, system, facts, runtime, pods }),
    );
    return (await pages)[name](call);
  };
  return { services: { stats } };
}
