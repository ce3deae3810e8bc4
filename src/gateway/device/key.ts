/** The key by which the gateway knows this device. It works beside any kind of credential. */
import { createPublicKey, type KeyObject } from "node:crypto";
import { join } from "node:path";
import type { Api } from "../../kube/api.ts";
import { type Node, NodeSchema } from "../../kube/objects.ts";
import { type NodeView, nodePath } from "../../node/node-view.ts";
import { keyToPem, parsePrivateKey } from "../../pki/pem.ts";
import { writeDurably } from "../../system/durable.ts";
import { type Log, orWarn } from "../../system/log.ts";
import type { System } from "../../system/system.ts";
import { MAX_FILE_BYTES } from "../../values/yaml.ts";
import { KEY_ANNOTATION } from "../protocol.ts";

const publicText = (key: KeyObject): string =>
  createPublicKey(key).export({ type: "spki", format: "der" }).toString("base64");

export class GatewayKey {
  readonly #path: string;
  #key: KeyObject | undefined;

  constructor(
    private readonly system: Pick<System, "disk" | "generateKey">,
    certDir: string,
    private readonly log: Log,
  ) {
    this.#path = join(certDir, "gateway.key");
  }

  /** This device's key, if it is the one that `node` has published. */
  async matching(node: Node | undefined): Promise<KeyObject | undefined> {
    this.#key ??= await this.system.disk
      .read(this.#path, MAX_FILE_BYTES)
      .then(parsePrivateKey)
      .catch(() => undefined);
    return this.#key && publicText(this.#key) === node?.metadata.annotations[KEY_ANNOTATION] ? this.#key : undefined;
  }

  /** Always a new key: an old one may have come with a cloned disk, and so be another device's too. */
  async publish(api: Api, view: NodeView, signal: AbortSignal): Promise<KeyObject> {
    const key = this.system.generateKey();
    const body = { metadata: { annotations: { [KEY_ANNOTATION]: publicText(key) } } };
    const call = { method: "PATCH", path: nodePath(view.name), patch: "merge", body } as const;
    const node = await api.call(call, NodeSchema, signal);
    this.#key = key;
    view.observe(node);
    // Without the file, the next start only has to publish another.
    await orWarn(
      this.log,
      "store the gateway's key",
      writeDurably(this.system.disk, this.#path, keyToPem(key)),
      signal,
    );
    return key;
  }
}
