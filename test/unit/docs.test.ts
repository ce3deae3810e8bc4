import { expect, test } from "bun:test";
import { join } from "node:path";
import { REFERENCES, withReferences } from "../../build/references.ts";

const root = join(import.meta.dir, "../..");
const read = (path) => Bun.file(join(root, path)).text();

test("every reference table stands in the manual as `npm run docs` writes it", async () => {
  const pages = await Promise.all([...new Bun.Glob("docs/*.md").scanSync(root)].map(read));
  for (const page of pages) expect(page).toBe(withReferences(page));
  for (const table of Object.values(REFERENCES)) expect(pages.join()).toContain(table);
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
