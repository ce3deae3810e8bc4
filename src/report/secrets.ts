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
import { parseYamlDocuments } from "../values/yaml.ts";

const STRUCK = "[redacted]";
/** A shorter value, such as `true` or `8080`, would strike out ordinary words. */
const MIN_LENGTH = 6;
/** A longer text is struck out by its lines. */
const MAX_LENGTH = 8192;
const MAX_FILE_BYTES = 32 << 20;

const PATTERNS: [RegExp, string][] = [
  [/-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(-----END [A-Z ]*-----|$)/g, STRUCK],
  [/\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*/g, STRUCK],
  [/\b[a-z0-9]{6}\.[a-z0-9]{16}\b(?![.-]\w)/g, STRUCK],
  [/(:\/\/)[^\s/"]{1,1024}@/g, `$1${STRUCK}@`],
  [/(:\/\/[^\s?"]{1,2048}\?)[^\s"]+/g, `$1${STRUCK}`],
  [/\b(Bearer|Basic) [\w.~+/=-]{8,}/g, `$1 ${STRUCK}`],
];

/** Fields of kubeconfigs and pods whose values are secret. `value` is that of a variable or a header. */
const SECRET_FIELDS = /^(token|password|client-key-data|proxy-url|value|args)$/;
/** What systemd and a login set. Their values are paths and names that a report needs. */
const PLAIN_VARIABLES =
  /^(PATH|HOME|PWD|OLDPWD|USER|LOGNAME|SHELL|TERM|LANG|LC_\w+|TMPDIR|HOSTNAME|\w+_DIRECTORY|XDG_\w+|SUDO_\w+|LIMPET_(PREFIX|LAST_GOOD_CONFIG)|NO_PROXY|no_proxy|_)$/;

function* stringsIn(value: unknown, isSecret: (field: string) => boolean, inside = false): Generator<string> {
  if (typeof value === "string" && inside) yield value;
  else if (Array.isArray(value)) for (const each of value) yield* stringsIn(each, isSecret, inside);
  else if (isRecord(value))
    for (const [field, each] of Object.entries(value)) yield* stringsIn(each, isSecret, inside || isSecret(field));
}

/** The forms in which a value may be repeated. */
function formsOf(secret: string): string[] {
  const url = URL.parse(secret.includes("://") ? secret : `http://${secret}`);
  // Of a proxy, the address is what finds a fault.
  if (url?.password) return [url.password, new URLSearchParams(`p=${url.password}`).get("p") ?? ""];
  return [secret, ...secret.split("\n")].map((form) => form.trim());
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
  const variables = environments.flatMap((env) => Object.entries(env)).filter(([name]) => !PLAIN_VARIABLES.test(name));
  const known = [
    ...variables.map(([, value]) => value ?? ""),
    ...(settings ? await storedSecrets(settings, system) : []),
  ];
  const secrets = [...new Set(known.flatMap(formsOf))]
    .filter((form) => form.length >= MIN_LENGTH && form.length <= MAX_LENGTH)
    .filter((form) => form !== settings?.nodeName && form !== "limpet")
    .sort((a, b) => b.length - a.length);
  return (text) => {
    const plain = PATTERNS.reduce((rest, [pattern, replacement]) => rest.replace(pattern, replacement), text);
    return secrets.reduce((rest, secret) => rest.replaceAll(secret, STRUCK), plain);
  };
}
