import { ProblemError } from "../problems/problem.ts";

/** An object is at most 1.5 MiB in etcd; escaped as JSON it can be larger. */
export const MAX_LINE_BYTES = 4 << 20;
export const NEWLINE = 10;

/** Splits a watch stream into its lines. A last line without its newline was cut, and is an error. */
export async function* lines(body: AsyncIterable<Uint8Array>): AsyncGenerator<string> {
  let parts: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of body) {
    for (let start = 0; start < chunk.length; ) {
      const newline = chunk.indexOf(NEWLINE, start);
      const end = newline < 0 ? chunk.length : newline;
      parts.push(chunk.subarray(start, end));
      size += end - start;
      if (size > MAX_LINE_BYTES) {
        throw new ProblemError("server-error", `a watch event is over the limit of ${MAX_LINE_BYTES >> 20} MiB`);
      }
      if (newline < 0) break;
      const line = Buffer.concat(parts).toString();
      parts = [];
      size = 0;
      start = end + 1;
      if (line.trim() !== "") yield line;
    }
  }
  if (size > 0) throw new ProblemError("connection-lost", "a watch ended in the middle of an event");
}
