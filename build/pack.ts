/** Writes a binary in the format of src/install/upgrade/delta.ts: whole, or as a delta from an older one. */
import { promisify } from "node:util";
import { constants, zstdCompress } from "node:zlib";
import { MAX_BASE_BYTES, PIECE_BYTES, pieceHeader } from "../src/install/upgrade/delta.ts";

const compress = promisify(zstdCompress);
const AT_ONCE = 4;

async function framed(piece: Buffer, baseOffset: number, dictionary: Buffer, level: number): Promise<Buffer> {
  const params = { [constants.ZSTD_c_compressionLevel]: level, [constants.ZSTD_c_windowLog]: 22 };
  const frame = await compress(piece, { params, ...(dictionary.length > 0 && { dictionary }) });
  return Buffer.concat([pieceHeader(baseOffset, dictionary.length, frame.length), frame]);
}

async function packPiece(binary: Buffer, at: number, base: Buffer, level: number): Promise<Uint8Array> {
  const piece = binary.subarray(at, at + PIECE_BYTES);
  if (piece.equals(base.subarray(at, at + piece.length))) return pieceHeader(at, piece.length, 0);
  // What a piece resembles lies about as far from the old binary's start, or about as far from its end.
  const offsets = [at, at + base.length - binary.length].map((near) =>
    Math.max(0, Math.min(near - PIECE_BYTES, base.length - MAX_BASE_BYTES)),
  );
  const tries = [...new Set(offsets)].map((from) =>
    framed(piece, from, base.subarray(from, from + MAX_BASE_BYTES), level),
  );
  return (await Promise.all(tries)).reduce((best, next) => (next.length < best.length ? next : best));
}

/** `base` is empty for the whole file. `level` is zstd's. */
export async function pack(binary: Buffer, base: Buffer, level: number): Promise<Buffer> {
  const pieces: Uint8Array[] = [];
  for (let at = 0; at < binary.length; at += AT_ONCE * PIECE_BYTES) {
    const starts = Array.from({ length: AT_ONCE }, (_, index) => at + index * PIECE_BYTES);
    const batch = starts.filter((start) => start < binary.length).map((start) => packPiece(binary, start, base, level));
    pieces.push(...(await Promise.all(batch)));
  }
  return Buffer.concat(pieces);
}
