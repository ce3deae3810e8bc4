/** Strikes secrets out of other programs' words: those that are known, and whatever looks like one. */

const STRUCK = "[redacted]";
/** A shorter value, such as `true` or `8080`, would strike out ordinary words. */
const MIN_LENGTH = 6;
/** A longer text is struck out by its lines. */
const MAX_LENGTH = 8192;

const PATTERNS: [RegExp, string][] = [
  [/-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(-----END [A-Z ]*-----|$)/g, STRUCK],
  [/\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*/g, STRUCK],
  [/\b[a-z0-9]{6}\.[a-z0-9]{16}\b(?![.-]\w)/g, STRUCK],
  [/(:\/\/)[^\s/"]{1,1024}@/g, `$1${STRUCK}@`],
  [/(:\/\/[^\s?"]{1,2048}\?)[^\s"]+/g, `$1${STRUCK}`],
  [/\b(Bearer|Basic) [\w.~+/=-]{8,}/g, `$1 ${STRUCK}`],
];

/** What systemd and a login set, and the names of files. Finding a fault takes their values. */
const PLAIN_VARIABLES =
  /^(PATH|HOME|PWD|OLDPWD|USER|LOGNAME|SHELL|TERM|LANG|LC_\w+|TMPDIR|HOSTNAME|\w+_(DIRECTORY|DIR|FILE|PATH)|XDG_\w+|SUDO_\w+|LIMPET_(PREFIX|LAST_GOOD_CONFIG)|NO_PROXY|no_proxy|_)$/;

/** The forms in which a value may be repeated. */
function formsOf(secret: string): string[] {
  const url = URL.parse(secret.includes("://") ? secret : `http://${secret}`);
  // Of a proxy, the address is what finds a fault.
  if (url?.password) return [url.password, new URLSearchParams(`p=${url.password}`).get("p") ?? ""];
  return [secret, ...secret.split("\n")].map((form) => form.trim());
}

export function secretVariables(env: Record<string, string | undefined>): string[] {
  return Object.entries(env).flatMap(([name, value]) => (value && !PLAIN_VARIABLES.test(name) ? [value] : []));
}

export function striking(known: string[]): (text: string) => string {
  const secrets = [...new Set(known.flatMap(formsOf))]
    .filter((form) => form.length >= MIN_LENGTH && form.length <= MAX_LENGTH && form !== "limpet")
    .sort((a, b) => b.length - a.length);
  return (text) => {
    const plain = PATTERNS.reduce((rest, [pattern, replacement]) => rest.replace(pattern, replacement), text);
    return secrets.reduce((rest, secret) => rest.replaceAll(secret, STRUCK), plain);
  };
}
