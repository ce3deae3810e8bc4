export const DEFAULT_PORTS: Record<string, number> = { "http:": 80, "https:": 443, "socks5:": 1080, "socks5h:": 1080 };

/** Without the brackets of an IPv6 address. */
export function hostOf(url: URL): string {
  return url.hostname.replace(/^\[|\]$/g, "");
}

export function portOf(url: URL): number {
  return Number(url.port) || (DEFAULT_PORTS[url.protocol] ?? 0);
}

/** `HOST:PORT`, with an IPv6 address in brackets. */
export function joinHostPort(host: string, port: number): string {
  return `${host.includes(":") ? `[${host}]` : host}:${port}`;
}

/** Decodes each `%XX`, and leaves any other "%" alone. */
export function unescaped(text: string): string {
  return text.replace(/(%[\da-f]{2})+/gi, (hex) => Buffer.from(hex.replaceAll("%", ""), "hex").toString());
}

/** A server's URL with its path prefix, and without any login or query. */
export function formatServer(server: URL): string {
  return server.origin + server.pathname.replace(/\/$/, "");
}
