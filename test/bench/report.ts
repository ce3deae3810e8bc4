/** Figures beside their targets, printed as a Markdown table. */
import { availableParallelism, cpus, loadavg, release } from "node:os";
import { refuse } from "../support/flags.ts";

export interface Pair {
  limpet: number;
  kubelet: number;
}

export function median(values: number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  return ((sorted[Math.floor(middle)] ?? Number.NaN) + (sorted[Math.ceil(middle)] ?? Number.NaN)) / 2;
}

/** Three significant digits. What was waited for in vain is infinite. */
export function show(value: number, unit = ""): string {
  if (value === Number.POSITIVE_INFINITY) return "never";
  return `${(value >= 1000 ? Math.round(value) : Number(value.toPrecision(3))).toLocaleString("en")} ${unit}`.trim();
}

export function progress(text: string): void {
  console.error(`${new Date().toISOString().slice(11, 19)} ${text}`);
}

/** A flag's value as a number above zero. */
export function positive(flag: string, text: string): number {
  return Number(text) > 0 ? Number(text) : refuse(`--${flag}: ${JSON.stringify(text)} is not a number above zero`);
}

interface Row {
  measure: string;
  ours: string;
  peer?: string;
  ratio?: string;
  target?: string;
  met?: boolean;
}

export class Report {
  readonly #rows: Row[] = [];

  /** A figure with no target. */
  note(measure: string, value: number, unit = ""): void {
    this.#add({ measure, ours: show(value, unit) });
  }

  /** Without `maxRatio`, the figures have no target. */
  compare(measure: string, { limpet, kubelet }: Pair, unit: string, maxRatio?: number): void {
    const ratio = limpet / kubelet;
    const verdict = maxRatio === undefined ? {} : { target: `≤ ${maxRatio}×`, met: ratio <= maxRatio };
    this.#add({
      measure,
      ours: show(limpet, unit),
      peer: show(kubelet, unit),
      ratio: `${ratio.toFixed(2)}×`,
      ...verdict,
    });
  }

  atMost(measure: string, value: number, unit: string, limit: number, kubelet?: number): void {
    const peer = kubelet === undefined ? undefined : show(kubelet, unit);
    const target = limit === 0 ? "none" : `≤ ${show(limit, unit)}`;
    this.#add({ measure, ours: show(value, unit), peer, target, met: value <= limit });
  }

  atLeast(measure: string, value: number, unit: string, limit: number): void {
    this.#add({ measure, ours: show(value, unit), target: `≥ ${show(limit, unit)}`, met: value >= limit });
  }

  /** Runs one part. If it breaks, that is a miss, and the other parts' figures are still printed. */
  async part(name: string, measure: () => Promise<void>): Promise<void> {
    progress(`measuring ${name}`);
    await measure().catch((error: unknown) => {
      console.error(error);
      this.#add({ measure: name, ours: "could not be measured", met: false });
    });
  }

  #add(row: Row): void {
    this.#rows.push(row);
    progress(`${row.measure}: ${row.ours}${row.peer ? `, the kubelet ${row.peer}` : ""}`);
  }

  /** Prints the table and exits: with 1 if a target was missed. */
  finish(): never {
    const verdict = (met?: boolean): string => (met === undefined ? "" : met ? "met" : "MISSED");
    const cells = this.#rows.map((row) =>
      [row.measure, row.ours, row.peer, row.ratio, row.target, verdict(row.met)].map((cell) => cell ?? ""),
    );
    const columns = ["Measure", "limpet", "kubelet", "Ratio", "Target", ""]
      .map((title, at) => [title, ...cells.map((row) => row[at] ?? "")])
      .filter((column) => column.slice(1).some(Boolean))
      .map(([title = "", ...rest]) => {
        const width = Math.max(title.length, ...rest.map((cell) => cell.length));
        return [title, "-".repeat(width), ...rest].map((cell) => cell.padEnd(width));
      });
    console.log();
    for (let line = 0; line < cells.length + 2; line++) {
      console.log(`| ${columns.map((column) => column[line]).join(" | ")} |`);
    }
    const missed = this.#rows.filter(({ met }) => met === false).length;
    const machine = `${availableParallelism()} cores of ${cpus()[0]?.model}, Linux ${release()}`;
    console.log(`\n${machine}, load ${loadavg()[2]?.toFixed(1)} over 15 minutes.`);
    console.log(missed === 0 ? "Every target was met." : `Targets missed: ${missed}.`);
    process.exit(missed === 0 ? 0 : 1);
  }
}
