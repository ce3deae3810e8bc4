/** Signed releases of the code under test, and a static web server for them that can misbehave. */
import { generateKeyPairSync, sign } from "node:crypto";
import { readFile } from "node:fs/promises";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { basename, join } from "node:path";
import { compile } from "../../build/compile.ts";
import { type Signing, signRelease } from "../../build/sign.ts";
import type { Json } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import type { KeyPair } from "./pki.ts";
import { listen } from "./ports.ts";

export const NEXT_VERSION = "99.0.0";
export const OWN_PLATFORM = `linux-${process.arch}`;

const keys = generateKeyPairSync("ed25519");
export const RELEASE_KEY = keys.privateKey;
export const RELEASE_PUBLIC_KEY = keys.publicKey.export({ type: "spki", format: "pem" }).toString();

let next: Promise<string> | undefined;

/** The same code as a later version. */
export function nextBinary(): Promise<string> {
  next ??= compile({ outfile: join(tempDir("next"), "limpet"), version: NEXT_VERSION });
  return next;
}

let earlier: Promise<string> | undefined;

/** The same code as an earlier version. */
export function earlierBinary(): Promise<string> {
  earlier ??= compile({ outfile: join(tempDir("earlier"), "limpet"), version: "0.0.1" });
  return earlier;
}

export type Files = Record<string, Buffer>;

/** By default a release of `nextBinary`, quickly compressed, with deltas from `previous`. */
export async function makeRelease(previous: string[], more: Partial<Signing> = {}): Promise<Files> {
  const binaries = more.binaries ?? { [OWN_PLATFORM]: { path: await nextBinary(), previous } };
  const usual = { key: RELEASE_KEY, version: NEXT_VERSION, rolloutPercent: 100, level: 3, folder: tempDir("release") };
  const paths = await signRelease({ ...usual, ...more, binaries });
  return Object.fromEntries(await Promise.all(paths.map(async (path) => [basename(path), await readFile(path)])));
}

/** The same files under a manifest that `edit` has changed, signed again. */
export function amended(files: Files, edit: (manifest: Json) => void): Files {
  const manifest = JSON.parse(String(files["release.json"]));
  edit(manifest);
  const bytes = Buffer.from(JSON.stringify(manifest));
  return { ...files, "release.json": bytes, "release.json.sig": sign(null, bytes, RELEASE_KEY) };
}

export const fileEnding = (files: Files, end: string): string =>
  Object.keys(files).find((name) => name.endsWith(end)) ?? "";

export class WebServer {
  port = 0;
  url = "";
  hasRanges = true;
  /** The next replies to downloads are reset after this many bytes, one for each entry. */
  cuts: number[] = [];
  readonly requests: { file: string; headers: IncomingMessage["headers"]; sentBytes: number }[] = [];
  /** Returns true if it has answered. */
  intercept: (request: IncomingMessage, response: ServerResponse) => unknown = () => false;
  readonly #server: Server;

  private constructor(
    public files: Files,
    pair?: KeyPair,
  ) {
    const serve = (request: IncomingMessage, response: ServerResponse): void => this.#serve(request, response);
    this.#server = pair ? createTlsServer(pair, serve) : createServer(serve);
  }

  /** With `pair`, it speaks HTTPS. */
  static async start(files: Files, pair?: KeyPair): Promise<WebServer> {
    const server = new WebServer(files, pair);
    server.port = await listen(server.#server);
    server.url = `${pair ? "https" : "http"}://127.0.0.1:${server.port}/limpet`;
    return server;
  }

  /** The requests for anything but the manifest and its signature. */
  get downloads(): WebServer["requests"] {
    return this.requests.filter(({ file }) => !file.startsWith("release.json"));
  }

  #serve(request: IncomingMessage, response: ServerResponse): void {
    const file = request.url?.split("/limpet/")[1] ?? "";
    const record = { file, headers: request.headers, sentBytes: 0 };
    this.requests.push(record);
    if (this.intercept(request, response)) return;
    const whole = this.files[file];
    if (!whole) return void response.writeHead(404).end("not found");
    const from = this.hasRanges ? Number(/^bytes=(\d+)-$/.exec(request.headers.range ?? "")?.[1] ?? 0) : 0;
    if (from > 0 && from >= whole.length) return void response.writeHead(416).end();
    const range = from > 0 ? { "content-range": `bytes ${from}-${whole.length - 1}/${whole.length}` } : {};
    response.writeHead(from > 0 ? 206 : 200, { "content-length": whole.length - from, ...range });
    const cut = file.startsWith("release.json") ? undefined : this.cuts.shift();
    const body = whole.subarray(from, cut === undefined ? undefined : from + cut);
    record.sentBytes = body.length;
    if (cut === undefined) response.end(body);
    else response.write(body, () => request.socket.end());
  }

  [Symbol.dispose](): void {
    this.#server.close();
    this.#server.closeAllConnections();
  }
}
