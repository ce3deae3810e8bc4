/** The logins that the device has for every pod: those of its config.json, and of its credential providers. */
import { join } from "node:path";
import type { Auth } from "../../cri/messages.ts";
import { problem } from "../../problems/problem.ts";
import { codeOf, reasonOf } from "../../system/errors.ts";
import { decodeText, MAX_FILE_BYTES } from "../../values/yaml.ts";
import type { ImageName } from "../spec/image-name.ts";
import type { CredentialProviders, NodeLoginParts } from "./credential-providers.ts";
import { parseDockerConfig } from "./docker-config.ts";
import { type Logins, loginsFor } from "./keyring.ts";

export class NodeLogins {
  readonly #providers: Promise<CredentialProviders> | undefined;

  constructor(private readonly parts: NodeLoginParts) {
    if (parts.settings.imageCredentialProviderConfig)
      this.#providers = import("./credential-providers.ts").then((it) => new it.CredentialProviders(parts));
  }

  /** What cannot be read or run is a problem, and the pull goes on without it. */
  async for(image: ImageName, signal: AbortSignal): Promise<Auth[]> {
    const provided = (await (await this.#providers)?.loginsFor(image, signal)) ?? [];
    return [...loginsFor(image, await this.#fromFile()), ...loginsFor(image, provided)];
  }

  /** The first file that can be read, of those that the kubelet looks for. */
  async #fromFile(): Promise<Logins[]> {
    const { settings, disk, env, problems } = this.parts;
    const homes = [env.HOME || "/root", "/"];
    const files = [
      ...[settings.kubeletDir, ...homes.map((home) => join(home, ".docker"))].map((it) => join(it, "config.json")),
      ...[settings.kubeletDir, ...homes].map((folder) => join(folder, ".dockercfg")),
    ];
    const found: Logins[] = [];
    const faults: string[] = [];
    for (const file of files) {
      try {
        found.push(parseDockerConfig(decodeText(await disk.read(file, MAX_FILE_BYTES)), file.endsWith(".dockercfg")));
        break;
      } catch (error) {
        if (!["ENOENT", "ENOTDIR"].includes(codeOf(error) ?? "")) faults.push(`cannot use ${file}: ${reasonOf(error)}`);
      }
    }
    problems.reportAll(
      "logins",
      faults.map((fault) => problem("registry-login-failed", fault)),
    );
    return found;
  }
}
