/**
 * The format of a release's downloads, and how a binary is made from one in a few megabytes of memory.
 *
 * A file is a row of pieces, each of which gives at most a MiB of the binary. A piece is a header and then a zstd frame,
 * whose dictionary is the part of the old binary that the header names. With no frame, that part is the result.
 * Headers are skippable frames, so a file that names no old binary is an ordinary .zst file.
 */
import { open } from "node:fs/promises";
import { zstdDecompressSync } from "node:zlib";
import { noteGarbage } from "../system/garbage.ts";

export const PIECE_BYTES = 1 << 20;
/** zstd copies its dictionary, so this much memory is needed twice. */
export const MAX_BASE_BYTES = PIECE_BYTES;
const MAX_FRAME_BYTES = PIECE_BYTES + (PIECE_BYTES >> 6);
const SKIPPABLE_FRAME = 0x184d2a50;
const HEADER_BYTES = 20;

/** Five little-endian numbers of 32 bits, of which the first two are zstd's. */
export function pieceHeader(baseOffset: number, baseBytes: number, frameBytes: number): Uint8Array {
  return new Uint8Array(Uint32Array.of(SKIPPABLE_FRAME, HEADER_BYTES - 8, baseOffset, baseBytes, frameBytes).buffer);
}

/** Yields the binary, piece by piece. Each is valid only until the next. */
export async function* unpack(downloadPath: string, basePath: string): AsyncGenerator<Buffer> {
  await using download = await open(downloadPath);
  await using base = await open(basePath);
  const { size } = await download.stat();
  const [frameSpace, baseSpace] = [Buffer.alloc(MAX_FRAME_BYTES), Buffer.alloc(MAX_BASE_BYTES)];
  const read = async (file: typeof base, space: Buffer, position: number, length: number): Promise<Buffer> => {
    const isWhole = length <= space.length && (await file.read(space, 0, length, position)).bytesRead === length;
    if (!isWhole) throw new Error("a piece of it is out of bounds");
    return space.subarray(0, length);
  };
  for (let at = 0; at < size; ) {
    const header = await read(download, frameSpace, at, HEADER_BYTES);
    const [baseOffset = 0, baseBytes = 0, frameBytes = 0] = [8, 12, 16].map((offset) => header.readUInt32LE(offset));
    const old = await read(base, baseSpace, baseOffset, baseBytes);
    const frame = await read(download, frameSpace, at + HEADER_BYTES, frameBytes);
    at += HEADER_BYTES + frameBytes;
    const options = { maxOutputLength: PIECE_BYTES, chunkSize: PIECE_BYTES, ...(baseBytes > 0 && { dictionary: old }) };
    yield frameBytes > 0 ? zstdDecompressSync(frame, options) : old;
    if (frameBytes > 0) noteGarbage(2 * PIECE_BYTES);
  }
}
