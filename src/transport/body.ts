import type { Readable } from "node:stream";

/** A stream's chunks. A cut stream may end with no error, so `failure` has the last word on whether it was whole. */
export async function* wholeBody(stream: Readable, failure: (error?: unknown) => unknown): AsyncGenerator<Uint8Array> {
  try {
    yield* stream;
  } catch (error) {
    throw failure(error);
  }
  const cut = failure();
  if (cut) throw cut;
}
