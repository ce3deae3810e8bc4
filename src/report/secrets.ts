/**
 * A report is made of text that should hold no secret. But other programs' words get into it, such as a credential
 * plugin's or the runtime's errors, so whatever the device knows to be secret, or looks so, is also struck out.
 */
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { lastGoodKubeconfig } from "../agent/last-good-kubeconfig.ts";
import type { Settings } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import { isRecord } from "../values/json.ts";
import { secretVariables, striking } from "../values/secrets.ts";
import { parseYamlDocuments } from "../values/yaml.ts";

const MAX_FILE_BYTES = 32 << 20;

/** Fields of kubeconfigs and pods whose values are secret. `value` is that of a variable or a header. */
const SECRET_FIELDS = /^(token|password|client-key-data|proxy-url|value|args)$/;
function* stringsIn(value: unknown, isSecret: (field: string) => boolean, inside = false): Generator<string> {
  if (typeof value === "string" && inside) yield value;
  else if (Array.isArray(value)) for (const each of value) yield* stringsIn(each, isSecret, inside);
  else if (isRecord(value))
    for (const [field, each] of Object.entries(value)) yield* stringsIn(each, isSecret, inside || isSecret(field));
}

async function storedSecrets(settings: Settings, { disk }: System): Promise<string[]> {
  const found: string[] = [];
  const read = (path: string): Promise<Buffer> => disk.read(path, MAX_FILE_BYTES).catch(() => Buffer.alloc(0));
  const filesIn = async (folder: string): Promise<string[]> =>
    (await readdir(folder).catch(() => [])).map((name) => join(folder, name));
  const parse = async (path: string): Promise<unknown> => {
    const bytes = await read(path);
    try {
      return path.endsWith(".json")
        ? JSON.parse(bytes.toString())
        : parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "last-wins" });
    } catch {
      return undefined;
    }
  };
  const { kubeconfig, bootstrapKubeconfig, rootDir } = settings;
  const kubeconfigs = [kubeconfig, `${kubeconfig}.previous`, lastGoodKubeconfig(settings), bootstrapKubeconfig ?? []];
  for (const path of [...kubeconfigs, await filesIn(join(rootDir, "checkpoint"))].flat()) {
    const content = await parse(path);
    found.push(...stringsIn(content, (field) => SECRET_FIELDS.test(field)));
    for (const file of stringsIn(content, (field) => field === "tokenFile"))
      found.push((await read(file.startsWith("/") ? file : join(path, "..", file))).toString());
  }
  for (const path of await filesIn(join(rootDir, "objects"))) {
    const content = await parse(path);
    if (![...stringsIn(content, (field) => field === "key")].some((key) => key.includes("/Secret/"))) continue;
    for (const value of stringsIn(content, (field) => field === "content"))
      found.push(value, Buffer.from(value, "base64").toString());
  }
  return found;
}

/** Gives a function that strikes secrets out of a text. `environments` are the agent's and the command's. */
export async function redactor(
  settings: Settings | undefined,
  environments: System["env"][],
  system: System,
): Promise<(text: string) => string> {
  const stored = settings ? await storedSecrets(settings, system) : [];
  const known = [...environments.flatMap(secretVariables), ...stored];
  return striking(known.filter((secret) => secret !== settings?.nodeName));
}
