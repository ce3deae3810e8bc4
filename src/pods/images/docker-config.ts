/** Registries' logins, as pull secrets and Docker's config files hold them. */
import * as v from "valibot";
import type { Auth } from "../../cri/messages.ts";
import { InvalidValue } from "../../values/invalid.ts";
import { goFields, parseJson } from "../../values/json.ts";
import type { Content } from "../spec/environment.ts";
import { own, text } from "../spec/fields.ts";
import type { Logins } from "./keyring.ts";

const struct = <Entries extends v.ObjectEntries>(
  entries: Entries,
): v.GenericSchema<unknown, v.InferOutput<v.ObjectSchema<Entries, undefined>>> =>
  v.pipe(v.unknown(), v.transform(goFields), v.object(entries));

/** The kubelet does not read these, so a bad one spoils nothing. */
const token = v.fallback(text, undefined);
const Entry = struct({ username: text, password: text, auth: text, identitytoken: token, registrytoken: token });
const ConfigJson = struct({ auths: v.optional(v.record(v.string(), Entry), {}) });

/** The key that holds the logins, by the type of the Secret. */
const SECRET_KEYS: Record<string, string> = {
  "kubernetes.io/dockerconfigjson": ".dockerconfigjson",
  "kubernetes.io/dockercfg": ".dockercfg",
};

function authOf({ username, password, auth, identitytoken, registrytoken }: v.InferOutput<typeof Entry>): Auth {
  const tokens = { identityToken: identitytoken, registryToken: registrytoken };
  if (!auth) return { username, password, ...tokens };
  const [, user, secret] = /^([^:]*):(.*)$/s.exec(Buffer.from(auth, "base64").toString()) ?? [];
  if (user === undefined) throw new InvalidValue('an "auth" is not USERNAME:PASSWORD in base64');
  return { username: user, password: secret, ...tokens };
}

/** The older `.dockercfg` holds the logins alone. An error never repeats the text. */
export function parseDockerConfig(json: string, isOlder: boolean): Logins {
  const value = parseJson(json);
  const parsed = v.safeParse(ConfigJson, isOlder ? { auths: value } : value);
  if (!parsed.success) throw new InvalidValue("it is not a mapping of registries to logins");
  return Object.fromEntries(Object.entries(parsed.output.auths).map(([key, entry]) => [key, authOf(entry)]));
}

/** A copy that an older limpet stored has no type. */
export function loginsInSecret({ binary, type }: Content): Logins {
  const key = type ? own(SECRET_KEYS, type) : Object.values(SECRET_KEYS).find((name) => binary[name]);
  if (!key) throw new InvalidValue("its type is not kubernetes.io/dockerconfigjson");
  return parseDockerConfig(Buffer.from(binary[key] ?? "", "base64").toString(), key === ".dockercfg");
}
