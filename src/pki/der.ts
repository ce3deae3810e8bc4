/**
 * Just enough DER to write a certificate request and to read a certificate's extensions. Once loaded, a library costs
 * 9 MiB for the first job and 2.7 MiB for the second.
 */

export interface Element {
  tag: number;
  content: Buffer;
}

/** The elements that stand one after another in `bytes`. Throws if one is cut short. */
export function elementsIn(bytes: Buffer): Element[] {
  const elements: Element[] = [];
  for (let at = 0; at < bytes.length; ) {
    const first = bytes.readUInt8(at + 1);
    const lengthBytes = first < 128 ? 0 : first - 128;
    const start = at + 2 + lengthBytes;
    const end = start + (first < 128 ? first : bytes.readUIntBE(at + 2, lengthBytes));
    if (end > bytes.length) throw new Error("an element is cut short");
    elements.push({ tag: bytes.readUInt8(at), content: bytes.subarray(start, end) });
    at = end;
  }
  return elements;
}

export function element(tag: number, ...content: Uint8Array[]): Buffer {
  const body = Buffer.concat(content);
  const digits: number[] = [];
  for (let rest = body.length; rest > 0; rest >>>= 8) digits.unshift(rest & 255);
  const length = body.length < 128 ? [body.length] : [0x80 | digits.length, ...digits];
  return Buffer.concat([Buffer.from([tag, ...length]), body]);
}

export const sequence = (...items: Uint8Array[]): Buffer => element(0x30, ...items);
export const set = (...items: Uint8Array[]): Buffer => element(0x31, ...items);
export const utf8 = (text: string): Buffer => element(0x0c, Buffer.from(text));
export const bitString = (bytes: Uint8Array): Buffer => element(0x03, Buffer.from([0]), bytes);

export function objectId(dotted: string): Buffer {
  const [first = 0, second = 0, ...rest] = dotted.split(".").map(Number);
  const base128 = (arc: number): number[] => {
    const digits = [arc & 127];
    for (let high = arc >>> 7; high > 0; high >>>= 7) digits.unshift(0x80 | (high & 127));
    return digits;
  };
  return element(0x06, Buffer.from([first * 40 + second, ...rest].flatMap(base128)));
}
