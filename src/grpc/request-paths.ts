/** Finds each call's :path in a connection's HPACK header blocks (RFC 7541). No other header is needed. */

/** The characters whose Huffman codes have 5, 6 and 7 bits, in the order of their codes. A method's name has no other. */
const BY_CODE_LENGTH = ["012aceiost", " %-./3456789=A_bdfghlmnpru", ":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz"];
const STATIC_ENTRIES = 61;
const STATIC_PATHS = [4, 5];

/** Stops at the padding, or at a character with a longer code. */
function fromHuffman(bytes: Buffer): string {
  let text = "";
  let [code, bits, firstCode] = [0, 0, 0];
  for (let at = 0; at < 8 * bytes.length; at++) {
    code = 2 * code + ((bytes.readUInt8(at >> 3) >> (7 - (at & 7))) & 1);
    if (++bits < 5) continue;
    const characters = BY_CODE_LENGTH[bits - 5];
    if (!characters) break;
    const character = characters[code - firstCode];
    text += character ?? "";
    if (character) [code, bits, firstCode] = [0, 0, 0];
    else firstCode = 2 * (firstCode + characters.length);
  }
  return text;
}

export class RequestPaths {
  /** The dynamic table, newest first: a path, or undefined for another header. No caller names an entry it has dropped. */
  readonly #table: (string | undefined)[] = [];

  /** The caller owes every block of the connection, whole and in order. Throws on one that is cut short. */
  read(block: Buffer): string {
    let at = 0;
    const integer = (prefixBits: number): number => {
      const most = (1 << prefixBits) - 1;
      let value = block.readUInt8(at++) & most;
      for (let scale = 1, more = value === most; more; scale *= 128) {
        const byte = block.readUInt8(at++);
        value += (byte & 127) * scale;
        more = byte > 127;
      }
      return value;
    };
    const text = (): string => {
      const isHuffman = block.readUInt8(at) > 127;
      const length = integer(7);
      const bytes = block.subarray(at, at + length);
      at += length;
      return isHuffman ? fromHuffman(bytes) : bytes.toString();
    };
    let path = "";
    while (at < block.length) {
      const first = block.readUInt8(at);
      if (first & 0x80) path = this.#pathAt(integer(7)) ?? path;
      else if ((first & 0xe0) === 0x20) integer(5);
      else {
        const isKept = Boolean(first & 0x40);
        const index = integer(isKept ? 6 : 4);
        const isPath = index === 0 ? text() === ":path" : this.#pathAt(index) !== undefined;
        const value = text();
        if (isKept) this.#table.unshift(isPath ? value : undefined);
        if (isPath) path = value;
      }
    }
    return path;
  }

  #pathAt(index: number): string | undefined {
    return STATIC_PATHS.includes(index) ? "/" : this.#table[index - STATIC_ENTRIES - 1];
  }
}
