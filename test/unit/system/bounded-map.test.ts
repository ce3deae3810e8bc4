import { expect, test } from "bun:test";
import { BoundedMap } from "../../../src/system/bounded-map.ts";

test("past its capacity, the entry that was set longest ago goes", () => {
  const map = new BoundedMap(2).set("a", 1).set("b", 2).set("a", 3).set("c", 4);
  expect(Object.fromEntries(map)).toEqual({ a: 3, c: 4 });
});
