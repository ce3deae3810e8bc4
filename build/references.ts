/** `npm run docs`: writes the manual's reference tables from the tables that the agent goes by. */
import { join } from "node:path";
import { KUBELET_RULES } from "../src/config/kubelet-fields.ts";
import { OPTION_GROUPS, type Option } from "../src/config/options.ts";
import { CATALOGUE, type Severity } from "../src/problems/catalogue.ts";

const code = (text: string): string => `\`${text}\``;

function table(head: string[], rows: string[][]): string {
  const line = (cells: string[]): string => `| ${cells.map((cell) => cell.replaceAll("|", "\\|")).join(" | ")} |\n`;
  return [head, head.map(() => "---"), ...rows].map(line).join("");
}

function settings(): string {
  const sections = Object.entries(OPTION_GROUPS).map(([title, group]) => {
    const options: [string, Option<unknown>][] = Object.entries(group);
    const rows = options.map(([key, { flag, help }]) => [flag ? code(`--${flag}`) : "none", code(key), help]);
    return `### ${title}\n\n${table(["Flag", "Key", "Meaning"], rows)}`;
  });
  return sections.join("\n");
}

function problems(wanted: Severity): string {
  const entries = Object.entries(CATALOGUE).filter(([, { severity }]) => severity === wanted);
  const rows = entries.map(([name, { meaning, remedy }]) => [code(name), meaning, remedy]);
  return table(["Code", "Means", "Do"], rows);
}

function kubeletFields(wanted: string): string {
  const rules = KUBELET_RULES.filter(({ treatment }) => treatment === wanted);
  const rows = rules.map(({ names, why }) => [names.map((name) => code(name.replace(/=$/, ""))).join(", "), why]);
  return table(["Fields and flags", "Because"], rows);
}

export const REFERENCES: Record<string, string> = {
  settings: settings(),
  errors: problems("error"),
  warnings: problems("warning"),
  refused: kubeletFields("refused"),
  warned: kubeletFields("warned"),
  ignored: kubeletFields("ignored"),
};

/** Fills each `<!-- generated: NAME -->` of the page, up to its `<!-- end -->`. */
export function withReferences(page: string): string {
  return page.replace(
    /(<!-- generated: (\w+) -->\n)[\s\S]*?(<!-- end -->)/g,
    (_, start: string, name: string, end: string) => `${start}\n${REFERENCES[name]}\n${end}`,
  );
}

if (import.meta.main) {
  for (const path of new Bun.Glob(join(import.meta.dir, "../docs/*.md")).scanSync()) {
    await Bun.write(path, withReferences(await Bun.file(path).text()));
  }
}
