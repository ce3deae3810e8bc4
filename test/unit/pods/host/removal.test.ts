import { expect, test } from "bun:test";
import * as fs from "node:fs/promises";
import { join } from "node:path";
import { removeTree } from "../../../../src/pods/host/removal.ts";
import { tempDir } from "../../../support/cleanup.ts";

const noTool = (argv) => Promise.reject(new Error(`${argv[0]} was run`));

test("folders that are deeper than a path can name are removed", async () => {
  const parent = tempDir("deep");
  const [top, next] = [join(parent, "top"), join(parent, "next")];
  const steps = "d/".repeat(200);
  await Bun.write(join(top, "file"), "");
  for (let depth = 0; depth < 8000; depth += 200) {
    await fs.mkdir(join(next, steps), { recursive: true });
    await fs.rename(top, join(next, steps, "top"));
    await fs.rename(next, top);
  }
  await removeTree(noTool, top);
  expect(await fs.readdir(parent)).toEqual([]);
});

test("a link is removed and not followed, and a name need not be UTF-8", async () => {
  const parent = tempDir("links");
  await Bun.write(join(parent, "outside/file"), "kept");
  await fs.mkdir(Buffer.from(join(parent, "top/caf\xe9/in"), "latin1"), { recursive: true });
  for (const link of ["top/link", "link"]) await fs.symlink(join(parent, "outside"), join(parent, link));
  for (const name of ["top", "link", "missing"]) await removeTree(noTool, join(parent, name));
  expect((await fs.readdir(parent, { recursive: true })).sort()).toEqual(["outside", "outside/file"]);
});
