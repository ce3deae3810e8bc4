import { BlockList, isIP } from "node:net";
import { InvalidValue } from "../values/invalid.ts";
import { DEFAULT_PORTS, hostOf, portOf } from "../values/url.ts";
import { at } from "./config-error.ts";

/** An error never shows the URL, which may hold a password. */
export function parseProxyUrl(text: string): URL {
  const url = URL.parse(text.includes("://") ? text : `http://${text}`);
  if (url?.hostname && url.protocol in DEFAULT_PORTS) return url;
  throw new InvalidValue("it is not a proxy's URL", "Write http://HOST:PORT, https://HOST:PORT or socks5://HOST:PORT.");
}

function inNetwork(host: string, network: string, bits: number | undefined): boolean {
  const family = isIP(host);
  const width = family === 4 ? 32 : 128;
  if (family === 0 || family !== isIP(network) || !((bits ?? width) <= width)) return false;
  const list = new BlockList();
  list.addSubnet(network, bits ?? width, family === 4 ? "ipv4" : "ipv6");
  return list.check(host, family === 4 ? "ipv4" : "ipv6");
}

/** One NO_PROXY entry, by Go's rules. */
function exempts(entry: string, host: string, port: number): boolean {
  if (entry === "*") return true;
  const [, network, bits] = /^(.+)\/(\d+)$/.exec(entry) ?? [];
  if (network) return inNetwork(host, network, Number(bits));
  const [, name = entry, wantedPort] = isIP(entry) ? [] : (/^\[?(.*?)\]?(?::(\d+))?$/.exec(entry) ?? []);
  if (name === "" || (wantedPort && Number(wantedPort) !== port)) return false;
  if (isIP(name)) return inNetwork(host, name, undefined);
  const suffix = name.replace(/^\*(?=\.)/, "");
  return suffix.startsWith(".") ? host.endsWith(suffix) : host === suffix || host.endsWith(`.${suffix}`);
}

/** The proxy that the environment sets for a server, as kubectl would choose it. */
export function proxyFromEnvironment(server: URL, env: Record<string, string | undefined>): URL | undefined {
  const variable = server.protocol === "https:" ? "HTTPS_PROXY" : "HTTP_PROXY";
  const setting = (env[variable] || env[variable.toLowerCase()])?.trim();
  if (!setting) return undefined;
  const exemptions = `127.0.0.0/8,::1,${env.NO_PROXY || env.no_proxy || ""}`.toLowerCase().split(",");
  const host = hostOf(server);
  if (host === "localhost" || exemptions.some((entry) => exempts(entry.trim(), host, portOf(server)))) return undefined;
  return at(variable, () => parseProxyUrl(setting));
}
