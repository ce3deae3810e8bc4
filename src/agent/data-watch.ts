/** Warns when the device keeps using far more data than an idle one, and says what uses it. */
import type { Settings } from "../config/settings.ts";
import { type BytesByPurpose, type DataUse, PURPOSES, type Purpose } from "../kube/data-use.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { type Problem, problem } from "../problems/problem.ts";
import { sleep } from "../system/async.ts";
import type { Clock } from "../system/clock.ts";
import { formatDuration } from "../values/duration.ts";
import { formatBytes } from "../values/quantity.ts";

export const MONTH_MS = 30 * 86_400_000;
const DATA_SAMPLE_MS = 60_000;
/** With its share of status reports and bookmarks. */
const IDLE_BYTES_PER_HEARTBEAT = 800;
/** Use counts as lasting if it is high in most of the last five spans. */
const SPANS = 5;
/** Ordinary work, such as a join or a rollout, fills a few minutes, so the shorter a span the more it may cost. */
const SPAN_LIMITS = [
  { samples: 1, timesIdle: 250 },
  { samples: 15, timesIdle: 8 },
  { samples: 240, timesIdle: 5 },
];

const CAUSES: Record<Purpose, [what: string, remedy: string]> = {
  heartbeat: ["heartbeats", "Look for lost packets on the link, or for another agent with this node's name."],
  node: ["the Node", "Find what keeps changing it: kubectl get node NAME --watch --show-managed-fields -o yaml"],
  pods: ["pods", "Find the pod that keeps changing: kubectl get pods -A --watch --field-selector spec.nodeName=NAME"],
  configMapsAndSecrets: ["ConfigMaps and Secrets", "Change those that pods here mount less often, or split them."],
  events: ["Events", "Mend what they warn of: kubectl get events -A --field-selector type=Warning"],
  gateway: ["calls through the gateway", "Look for a metrics scraper that calls this node, or a log that is followed."],
  handshakes: ["new connections", "Look for a link, NAT or balancer that keeps dropping the connection."],
  other: ["certificates and callers of the node API", "Look for a metrics scraper that calls this node."],
};

const sum = (bytes: BytesByPurpose): number => PURPOSES.reduce((total, purpose) => total + bytes[purpose], 0);

class DataWatch {
  /** For each length of span, the counts at the ends of the last few. */
  readonly #marks: BytesByPurpose[][] = SPAN_LIMITS.map(() => []);
  #samples = 0;

  constructor(
    private readonly heartbeatMs: number,
    private readonly nodeName: string,
  ) {}

  /** Takes the counts so far, once in each `DATA_SAMPLE_MS`. */
  sample(bytes: BytesByPurpose): Problem | undefined {
    const found = SPAN_LIMITS.map(({ samples, timesIdle }, at) => {
      const marks = this.#marks[at] ?? [];
      if (this.#samples % samples === 0 && marks.push(bytes) > SPANS + 1) marks.shift();
      return this.#judge(marks, samples * DATA_SAMPLE_MS, timesIdle);
    });
    this.#samples++;
    return found.find(Boolean);
  }

  #judge(marks: BytesByPurpose[], spanMs: number, timesIdle: number): Problem | undefined {
    const [first, last] = [marks[0], marks.at(-1)];
    const idleBytes = (IDLE_BYTES_PER_HEARTBEAT * spanMs) / this.heartbeatMs;
    const high = marks.slice(1).filter((mark, at) => sum(mark) - sum(marks[at] ?? mark) > timesIdle * idleBytes);
    if (!first || !last || high.length <= SPANS / 2) return undefined;
    const spans = marks.length - 1;
    const used = sum(last) - sum(first);
    const most = PURPOSES.reduce((a, b) => (last[b] - first[b] > last[a] - first[a] ? b : a));
    const [what, remedy] = CAUSES[most];
    return problem(
      "data-use-high",
      `at the rate of the last ${formatDuration(spans * spanMs)}, a month would cost ` +
        `${formatBytes((used * MONTH_MS) / (spans * spanMs))}, ${Math.round(used / spans / idleBytes)} times ` +
        `the idle rate; the largest part is for ${what}`,
      remedy.replace("NAME", this.nodeName),
    );
  }
}

export async function watchDataUse(
  dataUse: DataUse,
  settings: Pick<Settings, "heartbeatMs" | "nodeName">,
  clock: Clock,
  problems: ProblemBoard,
  signal: AbortSignal,
): Promise<never> {
  const watch = new DataWatch(settings.heartbeatMs, settings.nodeName);
  for (;;) {
    problems.report("data use", watch.sample(dataUse.bytes()));
    await sleep(clock, DATA_SAMPLE_MS, signal);
  }
}
