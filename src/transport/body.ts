import type { Readable } from "node:stream";

/**
 * A stream's chunks. A cut stream may end with no error, so `failure` has the last word on whether it was whole.
 * Listening starts now, not at the first read, because a stream that closes unread drops what it holds. Nothing
 * pauses the stream: every reader takes each chunk as it comes, and aborts past its own limit.
 */
export function wholeBody(stream: Readable, failure: (error?: unknown) => unknown): AsyncGenerator<Uint8Array> {
  const chunks: Uint8Array[] = [];
  let outcome: { cut: unknown } | undefined;
  let wake = (): void => {};
  const finish = (error?: unknown): void => {
    outcome ??= { cut: failure(error) };
    wake();
  };
  stream.on("data", (chunk: Uint8Array) => {
    chunks.push(chunk);
    wake();
  });
  stream.on("error", finish).once("end", finish);
  stream.once("close", () => finish(outcome ? undefined : new Error("the reply was cut short")));

  async function* read(): AsyncGenerator<Uint8Array> {
    while (chunks.length > 0 || !outcome) {
      const chunk = chunks.shift();
      if (chunk) yield chunk;
      else {
        await new Promise<void>((resolve) => {
          wake = resolve;
        });
      }
    }
    if (outcome.cut) throw outcome.cut;
  }
  return read();
}
