/** The kubelet's image credential providers: programs that print a registry's login. Loaded only if they are set. */
import { join } from "node:path";
import * as v from "valibot";
import type { Settings } from "../../config/settings.ts";
import type { ProblemBoard } from "../../problems/board.ts";
import { problem } from "../../problems/problem.ts";
import { abortable, withDeadline } from "../../system/async.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import type { System } from "../../system/system.ts";
import { parseDuration } from "../../values/duration.ts";
import { parseJson } from "../../values/json.ts";
import { MAX_FILE_BYTES, parseYamlDocuments } from "../../values/yaml.ts";
import type { ImageName } from "../spec/image-name.ts";
import { type Logins, matchesImage } from "./keyring.ts";

export interface NodeLoginParts extends Pick<System, "clock" | "disk" | "run" | "env"> {
  settings: Settings;
  problems: ProblemBoard;
  stopping: AbortSignal;
}

const RUN_TIMEOUT_MS = 60_000;

const Text = v.nullish(v.string(), "");
const Duration = v.pipe(v.string(), v.transform(parseDuration));
const ProviderSchema = v.object({
  name: v.pipe(v.string(), v.regex(/^(?!\.\.?$)[^/\s]+$/)),
  apiVersion: v.pipe(v.string(), v.regex(/^credentialprovider\.kubelet\.k8s\.io\/v1(alpha1|beta1)?$/)),
  matchImages: v.pipe(v.array(v.string()), v.minLength(1)),
  defaultCacheDuration: Duration,
  args: v.nullish(v.array(v.string()), []),
  env: v.nullish(v.array(v.object({ name: v.string(), value: Text })), []),
  tokenAttributes: v.nullish(v.object({ requireServiceAccount: v.nullish(v.string()) })),
});
const ConfigSchema = v.object({ kind: v.literal("CredentialProviderConfig"), providers: v.array(ProviderSchema) });
const ResponseSchema = v.object({
  kind: v.literal("CredentialProviderResponse"),
  apiVersion: v.string(),
  cacheKeyType: v.picklist(["Image", "Registry", "Global"]),
  cacheDuration: v.nullish(Duration),
  auth: v.nullish(v.record(v.string(), v.nullish(v.object({ username: Text, password: Text }), {})), {}),
});
type Provider = v.InferOutput<typeof ProviderSchema>;

/** The library's own message would quote the value, which may be a password. */
function parse<T>(schema: v.GenericSchema<unknown, T>, value: unknown): T {
  const result = v.safeParse(schema, value, { abortEarly: true });
  if (result.success) return result.output;
  throw new Error(`${v.getDotPath(result.issues[0]) ?? "its content"} is missing or wrong`);
}

export class CredentialProviders {
  /** By the provider's name and what its answer holds for. */
  readonly #cache = new Map<string, { logins: Logins; untilMs: number }>();
  /** Pods that start together share one run. */
  readonly #running = new Map<string, Promise<Logins[]>>();

  /** A mistake in the config shows at once, and not only at the first pull. */
  constructor(private readonly parts: NodeLoginParts) {
    void this.#providers();
  }

  async loginsFor(image: ImageName, signal: AbortSignal): Promise<Logins[]> {
    const matching = (await this.#providers()).filter(({ matchImages }) =>
      matchImages.some((it) => matchesImage(it, image)),
    );
    const answers = matching.map((provider) => {
      const key = `${provider.name} ${image.registry}/${image.repository}`;
      const answer = this.#running.get(key) ?? this.#ask(provider, image).finally(() => this.#running.delete(key));
      this.#running.set(key, answer);
      return answer;
    });
    return (await abortable(Promise.all(answers), signal)).flat();
  }

  /** Read for each pull, so that a corrected file needs no restart. */
  async #providers(): Promise<Provider[]> {
    const { settings, disk, problems } = this.parts;
    const top = settings.imageCredentialProviderConfig ?? "";
    const providers: Provider[] = [];
    let file = top;
    try {
      const files = await disk.list(top).then(
        (names) => names.filter((name) => /\.(json|ya?ml)$/.test(name)).map((name) => join(top, name)),
        (error: unknown) => (codeOf(error) === "ENOTDIR" ? [top] : Promise.reject(error)),
      );
      for (file of files.sort()) {
        const bytes = await disk.read(file, MAX_FILE_BYTES);
        const [document] = parseYamlDocuments(bytes, { scalars: "text", duplicateKeys: "refuse" });
        for (const provider of parse(ConfigSchema, document).providers) {
          if (providers.some(({ name }) => name === provider.name)) throw new Error(`${provider.name} is named twice`);
          providers.push(provider);
        }
      }
      const needy = providers.find(({ tokenAttributes }) => tokenAttributes);
      const message = `the credential provider ${needy?.name} gets no service account's token: limpet lacks tokenAttributes`;
      problems.report("providers", needy && problem("setting-not-honoured", message));
    } catch (error) {
      problems.report("providers", problem("registry-login-failed", `cannot use ${file}: ${reasonOf(error)}`));
    }
    return providers.filter(({ tokenAttributes }) => tokenAttributes?.requireServiceAccount !== "true");
  }

  async #ask(provider: Provider, { registry, repository }: ImageName): Promise<Logins[]> {
    const { clock, problems } = this.parts;
    const { name } = provider;
    const image = `${registry}/${repository}`;
    const keys = { Image: `${name} ${image}`, Registry: `${name} ${registry}`, Global: name };
    for (const [key, { untilMs }] of this.#cache) if (untilMs <= clock.monotonicMs()) this.#cache.delete(key);
    const [held] = Object.values(keys).flatMap((key) => this.#cache.get(key) ?? []);
    if (held) return [held.logins];
    try {
      const response = parse(ResponseSchema, parseJson(await this.#run(provider, image)));
      if (response.apiVersion !== provider.apiVersion) throw new Error(`its apiVersion is not ${provider.apiVersion}`);
      const { cacheKeyType, cacheDuration, auth } = response;
      const untilMs = clock.monotonicMs() + (cacheDuration ?? provider.defaultCacheDuration);
      this.#cache.set(keys[cacheKeyType], { logins: auth, untilMs });
      problems.report(`provider ${name}`, undefined);
      return [auth];
    } catch (error) {
      const message = `the credential provider ${name} gave no login for ${image}: ${reasonOf(error)}`;
      problems.report(`provider ${name}`, problem("registry-login-failed", message));
      return [];
    }
  }

  /** What it prints on standard error is dropped, as it may hold a secret. */
  async #run({ name, apiVersion, args, env }: Provider, image: string): Promise<string> {
    const { settings, clock, run, stopping } = this.parts;
    const command = {
      argv: [join(settings.imageCredentialProviderBinDir ?? "", name), ...args],
      env: { ...this.parts.env, NOTIFY_SOCKET: undefined, ...Object.fromEntries(env.map((it) => [it.name, it.value])) },
      input: JSON.stringify({ kind: "CredentialProviderRequest", apiVersion, image }),
      maxOutputBytes: MAX_FILE_BYTES,
    };
    const late = (): Error => new Error("it did not finish in a minute");
    const { exit, stdout } = await withDeadline(clock, RUN_TIMEOUT_MS, stopping, late, (own) => run(command, own));
    if (exit !== 0) throw new Error(`it ended with ${exit}`);
    return stdout;
  }
}
