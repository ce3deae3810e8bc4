import { expect, test } from "bun:test";
import { join } from "node:path";
import { OPTIONS } from "../../src/config/options.ts";
import { CATALOGUE } from "../../src/problems/catalogue.ts";

const root = join(import.meta.dir, "../..");
const read = (path) => Bun.file(join(root, path)).text();

test("every problem code has an entry in the troubleshooting page", async () => {
  const page = await read("docs/troubleshooting.md");
  expect(Object.keys(CATALOGUE).filter((code) => !page.includes(`| \`${code}\` |`))).toEqual([]);
});

test("every setting stands in the configuration page, by flag and by key", async () => {
  const page = await read("docs/configuration.md");
  const missing = [...OPTIONS].filter(([key, { flag }]) => !page.includes(`| \`--${flag}\` | \`${key}\` |`));
  expect(missing.map(([key]) => key)).toEqual([]);
});
