/** Writes a binary in the format of src/install/upgrade/delta.ts: whole, or as a delta from an older one. */
import { promisify } from "node:util";
import { constants, zstdCompress } from "node:zlib";
import { MAX_BASE_BYTES, PIECE_BYTES, pieceHeader } from "../src/upgrade/delta.ts";

const compress = promisify(zstdCompress);
const AT_ONCE = 4;
const MAX_TRIES = 8;

async function framed(piece: Buffer, baseOffset: number, dictionary: Buffer, level: number): Promise<Buffer> {
  const params = { [constants.ZSTD_c_compressionLevel]: level, [constants.ZSTD_c_windowLog]: 22 };
  const frame = await compress(piece, { params, ...(dictionary.length > 0 && { dictionary }) });
  return Buffer.concat([pieceHeader(baseOffset, dictionary.length, frame.length), frame]);
}

async function packPiece(
  piece: Buffer,
  at: number,
  base: Buffer,
  shifts: number[],
  level: number,
): Promise<Uint8Array> {
  if (piece.equals(base.subarray(at, at + piece.length))) return pieceHeader(at, piece.length, 0);
  const margin = (MAX_BASE_BYTES - piece.length) >> 1;
  const offsets = shifts.map((shift) => Math.max(0, Math.min(at + shift - margin, base.length - MAX_BASE_BYTES)));
  const tries = [...new Set(offsets)].map((from) =>
    framed(piece, from, base.subarray(from, from + MAX_BASE_BYTES), level),
  );
  return (await Promise.all(tries)).reduce((best, next) => (next.length < best.length ? next : best));
}

/** `base` is empty for the whole file. `level` is zstd's. */
export async function pack(binary: Buffer, base: Buffer, level: number): Promise<Buffer> {
  const size = base.length > 0 ? PIECE_BYTES / 4 : PIECE_BYTES;
  // Code has moved by anything from nothing to the difference in length.
  const difference = base.length - binary.length;
  const steps = Math.min(MAX_TRIES, Math.round((2 * Math.abs(difference)) / MAX_BASE_BYTES));
  const shifts = Array.from({ length: steps + 1 }, (_, step) => step && Math.round((difference * step) / steps));
  const pieces: Uint8Array[] = [];
  for (let at = 0; at < binary.length; at += AT_ONCE * size) {
    const starts = Array.from({ length: AT_ONCE }, (_, index) => at + index * size).filter((it) => it < binary.length);
    const batch = starts.map((start) => packPiece(binary.subarray(start, start + size), start, base, shifts, level));
    pieces.push(...(await Promise.all(batch)));
  }
  return Buffer.concat(pieces);
}
