/** Writes the tables of docs/kubelet.md from the one that the agent goes by. */
import { join } from "node:path";
import { KUBELET_RULES } from "../src/config/kubelet-fields.ts";

export const PAGE = join(import.meta.dir, "../docs/kubelet.md");

/** The page with its tables up to date. Each is the first after the heading that names its treatment. */
export function withTables(page: string): string {
  return page.replace(/^(### (Refused|Warned|Ignored)\b[^|]*)(\|.*\n)+/gm, (_, head: string, title: string) => {
    const rows = KUBELET_RULES.filter(({ treatment }) => treatment === title.toLowerCase()).map(
      ({ names, why }) => `| ${names.map((name) => `\`${name.replace(/=$/, "")}\``).join(", ")} | ${why} |\n`,
    );
    return `${head}| Fields and flags | Because |\n|---|---|\n${rows.join("")}`;
  });
}

if (import.meta.main) await Bun.write(PAGE, withTables(await Bun.file(PAGE).text()));
