import type { System } from "../system/system.ts";
import type { Download } from "../upgrade/manifest.ts";
import type { DownloadProgress } from "../upgrade/release.ts";
import { formatDuration } from "../values/duration.ts";
import { formatBytes } from "../values/quantity.ts";

const REDRAW_MS = 250;
const CLEAR_LINE = "\r\u001b[K";

/** Names each download, and on a terminal keeps one line up to date with how far it has come. */
export function downloadProgress({ clock, stdout, env }: System): DownloadProgress {
  const isTerminal = process.stdout.isTTY && env.TERM !== "dumb";
  let size = 0;
  let first: { atMs: number; bytes: number } | undefined;
  let drawnAtMs = Number.NEGATIVE_INFINITY;
  return {
    begin(download: Download): void {
      [size, first] = [download.size, undefined];
      stdout(
        `Downloading ${download.base ? "the delta" : "the whole file"} ${download.file} (${formatBytes(size)}).\n`,
      );
    },
    advance(bytes: number): void {
      const atMs = clock.monotonicMs();
      first ??= { atMs, bytes };
      if (!isTerminal || (atMs - drawnAtMs < REDRAW_MS && bytes < size)) return;
      drawnAtMs = atMs;
      const leftMs = ((size - bytes) * (atMs - first.atMs)) / (bytes - first.bytes);
      const left = leftMs >= 1000 && Number.isFinite(leftMs) ? `, ${formatDuration(leftMs)} left` : "";
      stdout(`${CLEAR_LINE}${Math.floor((100 * bytes) / size)}%  ${formatBytes(bytes)} of ${formatBytes(size)}${left}`);
    },
    end(): void {
      if (isTerminal && first) stdout("\n");
    },
  };
}
