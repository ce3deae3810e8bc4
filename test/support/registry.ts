/** A real image registry on the test network. Needs root. */
import { join } from "node:path";
import { stringify } from "yaml";
import { tempDir } from "./cleanup.ts";
import { buildImage, digest, type ImageOptions } from "./images.ts";
import { base64 } from "./kubeconfig.ts";
import type { Network } from "./network.ts";
import { freePort } from "./ports.ts";
import { Child, lastLines, plainEnv } from "./process.ts";
import { DEBIAN_PACKAGES, debianPackages } from "./tools.ts";
import { until } from "./wait.ts";

export interface Login {
  username: string;
  password: string;
}

/** It speaks plain HTTP, so each host needs `await host.containerd.trust(registry.address)`. */
export class Registry {
  private constructor(
    /** "host:port", as hosts reach it. */
    readonly address: string,
    /** Its output has a line per request. SIGSTOP makes pulls hang. */
    readonly process: Child,
    private readonly localUrl: string,
    private readonly login?: Login,
  ) {}

  /** With a `login`, pulls need it. */
  static async start(network: Network, login?: Login): Promise<Registry> {
    await debianPackages(...DEBIAN_PACKAGES.registry);
    const dir = tempDir("registry");
    const port = await freePort();
    const address = `${network.address}:${port}`;
    const htpasswd = join(dir, "htpasswd");
    if (login) {
      await Bun.write(
        htpasswd,
        `${login.username}:${await Bun.password.hash(login.password, { algorithm: "bcrypt", cost: 4 })}\n`,
      );
    }
    const config = {
      version: 0.1,
      storage: { filesystem: { rootdirectory: join(dir, "data") } },
      http: { addr: address, relativeurls: true },
      auth: login && { htpasswd: { realm: "test", path: htpasswd } },
    };
    await Bun.write(join(dir, "config.yaml"), stringify(config));
    const child = new Child(network.wrap(["docker-registry", "serve", join(dir, "config.yaml")]), { env: plainEnv() });
    const registry = new Registry(address, child, `http://127.0.0.1:${await network.expose(port)}`, login);
    await until("the registry to answer", () => registry.#send("GET", "/v2/"), {
      explain: () => lastLines(child.output),
    });
    return registry;
  }

  /** The value of `.dockerconfigjson` in a pull secret. */
  get dockerConfig(): string {
    return JSON.stringify({ auths: { [this.address]: { auth: this.#basic } } });
  }

  get #basic(): string {
    return base64(`${this.login?.username}:${this.login?.password}`);
  }

  /** Pushes a variant of busybox as, say, "app:2", and returns the full reference for a pod. `above` are the files of more layers. */
  async push(
    nameAndTag: string,
    options: ImageOptions = {},
    above: Record<string, string | Uint8Array>[] = [],
  ): Promise<string> {
    const [name, tag = "latest"] = nameAndTag.split(":");
    const upload = async (mediaType: string, bytes: Uint8Array): Promise<object> => {
      const location = (await this.#send("POST", `/v2/${name}/blobs/uploads/`)).headers.get("location");
      await this.#send("PUT", `${location}&digest=${digest(bytes)}`, bytes);
      return { mediaType, digest: digest(bytes), size: bytes.length };
    };
    const image = await buildImage(options);
    const mediaType = "application/vnd.oci.image.manifest.v1+json";
    const archives = await Promise.all(above.map((files) => new Bun.Archive(files).bytes()));
    const description = JSON.parse(Buffer.from(image.config).toString());
    description.rootfs.diff_ids.push(...archives.map(digest));
    const config = await upload("application/vnd.oci.image.config.v1+json", Buffer.from(JSON.stringify(description)));
    const layers = [await upload("application/vnd.oci.image.layer.v1.tar", image.layer)];
    for (const archive of archives)
      layers.push(await upload("application/vnd.oci.image.layer.v1.tar+gzip", Bun.gzipSync(archive)));
    const manifest = Buffer.from(JSON.stringify({ schemaVersion: 2, mediaType, config, layers }));
    await this.#send("PUT", `/v2/${name}/manifests/${tag}`, manifest, mediaType);
    return `${this.address}/${name}:${tag}`;
  }

  async #send(method: string, path: string, body?: Uint8Array, type = "application/octet-stream"): Promise<Response> {
    const headers = { "content-type": type, authorization: `Basic ${this.#basic}` };
    const response = await fetch(this.localUrl + path, { method, headers, body, keepalive: false });
    if (!response.ok) throw new Error(`${method} ${path}: ${response.status} ${await response.text()}`);
    return response;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.process.stop();
  }
}
