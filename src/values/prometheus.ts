/** Prometheus's text format. A sample whose value is `null` is left out. */
export type Sample = [labels: Record<string, string>, value: number | boolean | null, atMs?: number];

export const METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8";

export function family(name: string, help: string, samples: Sample[] | Sample[1]): string {
  const escaped = (value: string): string => value.replace(/["\\]/g, "\\$&").replace(/\n/g, "\\n");
  const lines = (Array.isArray(samples) ? samples : [[{}, samples] satisfies Sample])
    .filter(([, value]) => value !== null)
    .map(([labels, value, atMs]: Sample) => {
      const pairs = Object.entries(labels).map(([key, text]) => `${key}="${escaped(String(text))}"`);
      const time = atMs === undefined ? "" : ` ${Math.floor(atMs)}`;
      return `${name}${pairs.length > 0 ? `{${pairs.join(",")}}` : ""} ${Number(value)}${time}\n`;
    });
  return `# HELP ${name} ${help}\n# TYPE ${name} ${name.endsWith("_total") ? "counter" : "gauge"}\n${lines.join("")}`;
}
