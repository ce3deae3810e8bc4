import { reasonOf } from "../system/errors.ts";

/** A value that breaks a rule. The caller adds the file and field. */
export class InvalidValue extends Error {
  constructor(
    /** The value, and what is wrong with it. */
    readonly fault: string,
    /** A whole sentence. One that ends in a command has no full stop, so that it can be pasted. */
    readonly remedy?: string,
  ) {
    super(remedy ? `${fault}. ${remedy}` : fault);
  }
}

/** What went wrong, for a caller that has a remedy of its own. */
export function faultOf(error: unknown): string {
  return error instanceof InvalidValue ? error.fault : reasonOf(error);
}

/** A value as it is shown in a message: quoted, and cut short if long. */
export function quote(value: string): string {
  return JSON.stringify(value.length > 100 ? `${value.slice(0, 100)}…` : value);
}

function distance(a: string, b: string): number {
  let row = Array.from({ length: b.length + 1 }, (_, at) => at);
  for (const [i, letter] of [...a].entries()) {
    const next = [i + 1];
    for (let j = 0; j < b.length; j++) {
      next.push(Math.min((next[j] ?? 0) + 1, (row[j + 1] ?? 0) + 1, (row[j] ?? 0) + (letter === b[j] ? 0 : 1)));
    }
    row = next;
  }
  return row[b.length] ?? 0;
}

/** The known word that `typed` was most likely meant to be. */
export function closest(typed: string, known: readonly string[]): string | undefined {
  const plain = (word: string): string => word.slice(0, 100).toLowerCase().replace(/[-_]/g, "");
  const [best] = known
    .map((word) => ({ word, edits: distance(plain(typed), plain(word)) }))
    .sort((a, b) => a.edits - b.edits);
  return best && best.edits <= Math.max(2, typed.length / 4) ? best.word : undefined;
}
