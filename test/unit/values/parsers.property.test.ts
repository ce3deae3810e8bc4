import { describe, expect, test } from "bun:test";
import * as fc from "fast-check";
import { parseDuration } from "../../../src/values/duration.ts";
import { InvalidValue } from "../../../src/values/invalid.ts";
import { parseNodeName } from "../../../src/values/names.ts";
import {
  formatBytesQuantity,
  formatMilliQuantity,
  parseMilliQuantity,
  parseQuantity,
} from "../../../src/values/quantity.ts";
import { parseTaint } from "../../../src/values/taints.ts";
import { parseThreshold } from "../../../src/values/threshold.ts";
import { expectQuickRefusal, forAll, resultOrRefusal } from "../../support/fuzz.ts";

describe("a quantity", () => {
  /** Each suffix's worth in billionths. */
  const NANOS = {
    ...{ n: 1n, u: 10n ** 3n, m: 10n ** 6n, "": 10n ** 9n, k: 10n ** 12n, M: 10n ** 15n, G: 10n ** 18n },
    ...{ e3: 10n ** 12n, "E-2": 10n ** 7n, Ki: (10n ** 9n) << 10n, Mi: (10n ** 9n) << 20n, Gi: (10n ** 9n) << 30n },
  };
  const roundedUp = (over, under) => Number((over + under - 1n) / under);

  test("is what exact arithmetic makes it, rounded up", () =>
    forAll(
      fc.tuple(fc.nat(999), fc.nat(999), fc.constantFrom(...Object.keys(NANOS))),
      ([whole, thousandths, suffix]) => {
        const text = `${whole}.${String(thousandths).padStart(3, "0")}${suffix}`;
        const scaled = BigInt(whole * 1000 + thousandths) * NANOS[suffix];
        expect(parseQuantity(text)).toBe(roundedUp(scaled, 10n ** 12n));
        expect(parseMilliQuantity(text)).toBe(roundedUp(scaled, 10n ** 9n));
      },
    ));

  test("reads back as it was formatted", () =>
    forAll(fc.tuple(fc.nat(2 ** 20), fc.nat(32)), ([count, shift]) => {
      expect(parseQuantity(formatBytesQuantity(count * 2 ** shift))).toBe(count * 2 ** shift);
      expect(parseMilliQuantity(formatMilliQuantity(count))).toBe(count);
    }));

  test.each(["", "Mi", "1 Mi", "1mi", "1K", "1MB", "1e", "0x10", "1,5", "Infinity", "1\n", "１"])(
    "is not %j",
    (text) => {
      expect(() => parseQuantity(text)).toThrow(InvalidValue);
    },
  );
});

test("a duration is the sum of its parts", () => {
  const part = fc.tuple(fc.nat(5000), fc.constantFrom(["ms", 1], ["s", 1000], ["m", 60_000], ["h", 3_600_000]));
  return forAll(fc.array(part, { minLength: 1, maxLength: 6 }), (parts) => {
    const text = parts.map(([count, [unit]]) => `${count}${unit}`).join("");
    expect(parseDuration(text)).toBe(parts.reduce((sum, [count, [, ms]]) => sum + count * ms, 0));
  });
});

describe.each(
  [parseQuantity, parseMilliQuantity, parseDuration, parseThreshold, parseTaint, parseNodeName].map((f) => [f.name, f]),
)("%s", (_, parse) => {
  test("gives a finite result for any text, or a short refusal", () => {
    const unit = fc.constantFrom(..."019.+-eE%=:/ ", "99", "Ki", "Ei", "m", "h", "µs", "a", "NoSchedule");
    return forAll(
      fc.oneof(fc.string({ unit, maxLength: 6 }), fc.string({ unit: "binary", size: "medium" })),
      (text) => {
        const result = resultOrRefusal(InvalidValue, () => parse(text));
        if (result instanceof InvalidValue) expect(result.message.length).toBeLessThan(1000);
        else expect(JSON.stringify(result)).not.toMatch(/^null$|:null/);
      },
    );
  });

  test("refuses a megabyte of near misses quickly", () => {
    for (const piece of ["1", "1.", "a-", "=", " ", "1h"]) {
      expectQuickRefusal(InvalidValue, () => parse(`${piece.repeat(500_000)}!%`));
    }
  });
});
