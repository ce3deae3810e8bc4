/** Registries' logins, as pull secrets and Docker's config files hold them. */
import * as v from "valibot";
import type { Auth } from "../../cri/messages.ts";
import { InvalidValue } from "../../values/invalid.ts";
import { goFields, parseJson } from "../../values/json.ts";
import type { Content } from "../spec/environment.ts";
import { text } from "../spec/fields.ts";
import { covers, type ImageName } from "../spec/image-name.ts";

const struct = <Entries extends v.ObjectEntries>(
  entries: Entries,
): v.GenericSchema<unknown, v.InferOutput<v.ObjectSchema<Entries, undefined>>> =>
  v.pipe(v.unknown(), v.transform(goFields), v.object(entries));

/** By a pattern of images. */
export const LoginsSchema = v.record(
  v.string(),
  struct({ username: text, password: text, auth: text, identitytoken: text, registrytoken: text }),
);
export type Logins = v.InferOutput<typeof LoginsSchema>;

const ConfigJson = struct({ auths: v.optional(LoginsSchema, {}) });

/** The older `.dockercfg` holds the logins alone. An error never repeats the text. */
export function parseDockerConfig(json: string, isOlder: boolean): Logins {
  const value = parseJson(json);
  const parsed = v.safeParse(ConfigJson, isOlder ? { auths: value } : value);
  if (!parsed.success) throw new InvalidValue("it is not a mapping of registries to logins");
  return parsed.output.auths;
}

export function loginsInSecret({ binary }: Content): Logins {
  const key = [".dockerconfigjson", ".dockercfg"].find((name) => binary[name]);
  if (!key) throw new InvalidValue("it has no key .dockerconfigjson");
  return parseDockerConfig(Buffer.from(binary[key] ?? "", "base64").toString(), key === ".dockercfg");
}

/** The logins to try, the most specific first. */
export function loginsFor(image: ImageName, all: Logins[]): Auth[] {
  return all
    .flatMap((logins) => Object.entries(logins))
    .filter(([key]) => covers(key, image))
    .sort(([a], [b]) => b.length - a.length)
    .map(([, { username, password, auth = "", identitytoken, registrytoken }]) => {
      const [, user = username, secret = password] =
        /^([^:]*):(.*)$/s.exec(Buffer.from(auth, "base64").toString()) ?? [];
      return { username: user, password: secret, identityToken: identitytoken, registryToken: registrytoken };
    });
}
