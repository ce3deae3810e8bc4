/**
 * The runtime's log format: one record a line, `TIME STREAM TAGS TEXT`. A long line of output is split into records
 * tagged P, and one last that is not. Text is handled as latin1, which leaves every byte as it is.
 */

/** No header is longer. A line that has none by then is damage, as a power cut leaves, and is skipped. */
export const MAX_HEADER_LENGTH = 96;

const HEADER = /(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d) std(?:out|err) ([A-Z])[!-~]{0,32} /y;

export interface Header {
  seconds: string;
  fraction: string;
  zone: string;
  partial: boolean;
  length: number;
}

export function headerAt(text: string, at: number): Header | undefined {
  HEADER.lastIndex = at;
  const match = HEADER.exec(text);
  if (!match) return undefined;
  return {
    seconds: match[1] ?? "",
    fraction: match[2] ?? "",
    zone: match[3] ?? "",
    partial: match[4] === "P",
    length: match[0].length,
  };
}

export interface Presentation {
  sinceMs: number | undefined;
  timestamps: boolean;
}

/** Turns records into what the container printed. It holds back at most one header, however long a line is. */
export class Decoder {
  #heldBack = "";
  /** Set while inside a record's text. */
  #record: { shown: boolean; partial: boolean } | undefined;
  /** Set between the records of a split line, which is shown or hidden as a whole. */
  #line: { shown: boolean } | undefined;

  constructor(private readonly presentation: Presentation) {}

  decode(chunk: string): string {
    const text = this.#heldBack + chunk;
    this.#heldBack = "";
    let output = "";
    for (let at = 0; at < text.length; ) {
      const end = text.indexOf("\n", at);
      if (!this.#record) {
        const header = headerAt(text, at);
        if (!header && end < 0 && text.length - at < MAX_HEADER_LENGTH) {
          this.#heldBack = text.slice(at);
          break;
        }
        if (header) output += this.#begin(header);
        this.#record = { shown: Boolean(header && this.#line?.shown), partial: header?.partial ?? true };
        at += header?.length ?? 0;
      }
      const { shown, partial } = this.#record;
      if (shown) output += text.slice(at, end < 0 ? text.length : partial ? end : end + 1);
      if (end < 0) break;
      if (!partial) this.#line = undefined;
      this.#record = undefined;
      at = end + 1;
    }
    return output;
  }

  /** A split line goes on in the next file, and a torn record does not. */
  endFile(): string {
    const torn = this.#record ? this.decode("\n") : "";
    this.#heldBack = "";
    return torn;
  }

  #begin({ seconds, fraction, zone }: Header): string {
    if (this.#line) return "";
    const { sinceMs, timestamps } = this.presentation;
    const shown = sinceMs === undefined || Date.parse(seconds + zone) + 1000 * Number(`0.${fraction}`) >= sinceMs;
    this.#line = { shown };
    return shown && timestamps ? `${seconds}.${fraction.padEnd(9, "0")}${zone} ` : "";
  }
}
