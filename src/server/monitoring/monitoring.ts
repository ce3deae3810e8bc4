/** What monitoring systems read. It is loaded at their first request, and nothing is gathered between requests. */
import { totalmem } from "node:os";
import { METRICS_TYPE } from "../../values/prometheus.ts";
import { type Call, isOn } from "../call.ts";
import type { Context, StatsContext } from "../context.ts";
import { cadvisorMetrics } from "./cadvisor.ts";
import { configz } from "./configz.ts";
import { kubeletMetrics, probeMetrics, SliMetrics } from "./kubelet-metrics.ts";
import { resourceMetrics } from "./resource.ts";
import { Summarizer } from "./summary.ts";

type Page = [type: string, text: string];
type PageOf = (call: Pick<Call, "query" | "connection">) => Promise<Page>;
type StatsPages = Record<"resource" | "cadvisor" | "probes" | "summary", PageOf>;
export type Pages = StatsPages & Record<"metrics" | "slis" | "configz", PageOf>;

const metrics = (text: string): Page => [METRICS_TYPE, text];
const json = (value: object): Page => ["application/json", JSON.stringify(value)];

/** Those that the read-only port serves too. */
export function statsPages(context: StatsContext): StatsPages {
  const summarizer = new Summarizer(context);
  return {
    resource: async ({ connection }) => metrics(await resourceMetrics(context, connection.signal)),
    cadvisor: async () => metrics(await cadvisorMetrics(context)),
    probes: async () => metrics(probeMetrics(context)),
    summary: async ({ query, connection }) =>
      json(await summarizer.summary(isOn(query, "only_cpu_and_memory"), connection.signal)),
  };
}

export function monitoringPages(context: Context): Pages {
  const slis = new SliMetrics(context);
  return {
    ...statsPages(context),
    metrics: async () => metrics(await kubeletMetrics(context)),
    slis: async () => metrics(slis.text()),
    configz: async () => json(configz(context.settings, totalmem())),
  };
}
