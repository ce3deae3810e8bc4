import { stringify } from "yaml";
import { at, ConfigError, readConfigFile } from "../../config/config-error.ts";
import { type Kubeconfig, type Material, parseKubeconfig } from "../../config/kubeconfig.ts";
import { proxyFromEnvironment } from "../../config/proxy-settings.ts";
import { joinCertificates, pairOf, parseCertificates, parsePrivateKey, parseTrustedCas } from "../../pki/pem.ts";
import { orMissing } from "../../system/disk.ts";
import { writeDurably } from "../../system/durable.ts";
import { codeOf } from "../../system/errors.ts";
import type { System } from "../../system/system.ts";
import type { Endpoint } from "../../transport/access.ts";
import { decodeText, MAX_FILE_BYTES } from "../../values/yaml.ts";
import { type Credential, checkToken, credentialOf, type Source } from "../credential.ts";
import type { CaStore } from "../trust/ca-store.ts";

export interface LoadedKubeconfig {
  config: Kubeconfig;
  endpoint: Endpoint;
  /** A digest of the endpoint. */
  endpointId: string;
  /** The CA that the kubeconfig gives. The endpoint has the cluster's bundle instead, if there is one. */
  ownCa: string | undefined;
}

/** Keeps the result for the last input, so that a file which is read again and again is parsed once. */
class Memo<T> {
  #last: { inputs: unknown[]; result: T } | undefined;

  get(inputs: unknown[], compute: () => T): T {
    const same = (old: unknown, at: number): boolean => {
      const now = inputs[at];
      return old === now || (Buffer.isBuffer(old) && Buffer.isBuffer(now) && old.equals(now));
    };
    if (!this.#last?.inputs.every(same)) this.#last = { inputs, result: compute() };
    return this.#last.result;
  }
}

function isMissingFile(error: unknown): boolean {
  return error instanceof ConfigError && codeOf(error.cause) === "ENOENT";
}

/** A kubeconfig and the files that it names, as they are on disk at each call. Failures are `ConfigError`s. */
export class KubeconfigFile {
  readonly #config = new Memo<Kubeconfig>();
  readonly #ca = new Memo<string | undefined>();
  readonly #credential = new Memo<Credential>();

  constructor(
    private readonly system: Pick<System, "disk" | "env">,
    readonly path: string,
    private readonly flag: string,
    private readonly caStore?: CaStore,
  ) {}

  /** `undefined` if the kubeconfig itself does not exist. */
  async load(): Promise<LoadedKubeconfig | undefined> {
    const bytes = await readConfigFile(this.system.disk, this.flag, this.path).catch((error: unknown) => {
      if (!isMissingFile(error)) throw error;
    });
    if (!bytes) return undefined;
    const config = this.#config.get([bytes], () => parseKubeconfig(this.path, bytes));
    const { server, ca, serverName, insecure, proxy } = config.cluster;
    const caBytes = ca && (await this.#read(ca));
    const ownCa = this.#ca.get(
      [caBytes],
      () => ca && caBytes && at(nameOf(ca), () => joinCertificates(parseTrustedCas(caBytes))),
    );
    const trusted = this.caStore ? await this.caStore.caFor(ownCa) : ownCa;
    const endpoint = {
      server,
      serverName,
      insecure,
      ca: trusted,
      proxy: proxy ?? proxyFromEnvironment(server, this.system.env),
    };
    return { config, endpoint, endpointId: Bun.hash(JSON.stringify(endpoint)).toString(16), ownCa };
  }

  /** The certificate or token of the kubeconfig's user, if it has one. */
  async staticCredential({ user }: Kubeconfig): Promise<Credential | undefined> {
    const { pair, tokenFile, where } = user;
    if (!pair && !tokenFile && !user.token) return undefined;
    const certificate = pair && (await this.#read(pair.certificate));
    const key = pair && (await this.#read(pair.key));
    const filed = tokenFile
      ? await readConfigFile(this.system.disk, `${where}.tokenFile`, tokenFile).catch((error: unknown) => {
          if (!user.token) throw error;
        })
      : undefined;
    return this.#credential.get([user, certificate, key, filed], () => {
      const typed = (filed && decodeText(filed).trim()) || user.token || (tokenFile && "");
      const token =
        typed === undefined
          ? undefined
          : at(filed ? `${where}.tokenFile (${tokenFile})` : `${where}.token`, () => checkToken(typed));
      if (!pair || !certificate || !key)
        return credentialOf(filed ? "token-file" : "kubeconfig", (filed && tokenFile) || this.path, undefined, token);
      const chain = at(nameOf(pair.certificate), () => parseCertificates(certificate));
      const parsed = at(nameOf(pair.key), () => pairOf(chain, parsePrivateKey(key)));
      const [source, location]: [Source, string] =
        pair.certificate.kind === "file" ? ["certificate-file", pair.certificate.path] : ["kubeconfig", this.path];
      return credentialOf(source, location, parsed, token);
    });
  }

  /** Writes a kubeconfig that kubectl can use too. One that was there, and differs, is kept as `.previous`. */
  async write(endpoint: Endpoint, proxy: URL | undefined, pairPath: string): Promise<void> {
    const cluster = {
      server: endpoint.server.href.replace(/\/$/, ""),
      "certificate-authority-data": endpoint.ca && btoa(endpoint.ca),
      "tls-server-name": endpoint.serverName,
      "insecure-skip-tls-verify": endpoint.insecure || undefined,
      "proxy-url": proxy?.href.replace(/\/$/, ""),
    };
    const config = {
      apiVersion: "v1",
      kind: "Config",
      clusters: [{ name: "cluster", cluster }],
      users: [{ name: "node", user: { "client-certificate": pairPath, "client-key": pairPath } }],
      contexts: [{ name: "node", context: { cluster: "cluster", user: "node" } }],
      "current-context": "node",
    };
    const text = stringify(config, { lineWidth: 0 });
    const { disk } = this.system;
    const old = await orMissing(disk.read(this.path, MAX_FILE_BYTES));
    if (old?.length && old.toString() !== text) await writeDurably(disk, `${this.path}.previous`, old);
    await writeDurably(disk, this.path, text);
    await this.caStore?.yieldTo(endpoint.ca);
  }

  async #read(material: Material): Promise<Buffer> {
    return material.kind === "inline"
      ? material.bytes
      : readConfigFile(this.system.disk, material.where, material.path);
  }
}

function nameOf(material: Material): string {
  return material.kind === "file" ? `${material.where} (${material.path})` : material.where;
}
