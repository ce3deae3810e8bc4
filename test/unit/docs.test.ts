import { expect, test } from "bun:test";
import { join } from "node:path";
import { withTables } from "../../build/kubelet-page.ts";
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
  const missing = [...OPTIONS].filter(
    ([key, { flag }]) => !page.includes(`| ${flag ? `\`--${flag}\`` : "none"} | \`${key}\` |`),
  );
  expect(missing.map(([key]) => key)).toEqual([]);
});

test("the kubelet's page has the tables that build/kubelet-page.ts writes", async () => {
  const page = await read("docs/kubelet.md");
  expect(page).toContain("| `--runonce` |");
  expect(page).toBe(withTables(page));
});

test("every link between pages leads to a file, and to a heading in it", async () => {
  const anchor = (heading) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-");
  const links = [];
  for (const page of ["README.md", ...new Bun.Glob("docs/*.md").scanSync(root)]) {
    for (const [, file, heading] of (await read(page)).matchAll(/\]\((?!https?:)([^)#]*)#?([^)]*)\)/g)) {
      const text = await read(file ? join(page, "..", file) : page).catch(() => undefined);
      const headings = [...(text ?? "").matchAll(/^#+ (.*)$/gm)].map(([, title]) => anchor(title));
      links.push({ page, file, heading, leads: text !== undefined && (!heading || headings.includes(heading)) });
    }
  }
  expect(links).not.toBeEmpty();
  expect(links.filter(({ leads }) => !leads)).toEqual([]);
});
