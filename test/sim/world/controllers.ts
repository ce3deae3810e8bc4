/** Models of kube-controller-manager's node lifecycle controller, and of its approver and signer. */
import { Topic } from "../../../src/system/async.ts";
import { formatTime } from "../../../src/values/time.ts";
import { CSRS, condition, type Json, leasePath, nodePath } from "../../support/api.ts";
import type { ApiServer } from "./api-server.ts";
import type { Authority } from "./authority.ts";
import { HOUR, MINUTE, SECOND, type Time } from "./time.ts";

export class NodeController {
  readonly markedUnknown = new Topic();
  #seen: { uid: string; heartbeat: string; renewTime: string | undefined; atMs: number } | undefined;

  constructor(
    private readonly time: Time,
    private readonly server: ApiServer,
    private readonly name: string,
    private readonly graceMs = 50 * SECOND,
  ) {
    time.every(graceMs / 10, () => this.#monitor());
  }

  #monitor(): void {
    const { objects, up } = this.server;
    const node = objects.get(nodePath(this.name));
    // Without its API server the controller loses its leadership, and starts afresh.
    if (!node || !up || node.metadata.uid !== this.#seen?.uid) this.#seen = undefined;
    if (!node || !up) return;
    const atMs = this.time.elapsedMs;
    const ready = condition(node, "Ready");
    const renewTime = objects.get(leasePath(this.name))?.spec.renewTime;
    // A renewal counts only if it is later than the one remembered, and only a status write makes it forget that one.
    const remembered = this.#seen?.renewTime ?? "";
    if (!this.#seen || this.#seen.heartbeat !== ready?.lastHeartbeatTime) {
      this.#seen = { uid: node.metadata.uid, heartbeat: ready?.lastHeartbeatTime, renewTime: undefined, atMs };
    }
    if (renewTime > remembered) this.#seen = { ...this.#seen, renewTime, atMs };
    if (atMs - this.#seen.atMs <= this.graceMs || ready?.status === "Unknown") return;
    const conditions = ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map((type) => ({
      type,
      status: "Unknown",
      reason: "NodeStatusUnknown",
      lastTransitionTime: formatTime(this.time.dateMs),
    }));
    objects.patch(nodePath(this.name), { status: { conditions } });
    this.markedUnknown.publish();
  }
}

/** A P-256 SubjectPublicKeyInfo always starts so, and has 91 bytes. */
const P256_PREFIX = Buffer.from("3059301306072a8648ce3d020106082a8648ce3d030107", "hex");

export type Verdict = "approve" | "ignore" | "deny" | "fail" | "delete";

export class Signer {
  /** What becomes of new requests. */
  policy: Verdict = "approve";
  /** Every request that was ever made. */
  readonly requests: { name: string; atMs: number; user: string }[] = [];

  constructor(
    private readonly time: Time,
    private readonly server: ApiServer,
    private readonly authority: Authority,
    public lifeMs: number,
  ) {
    server.objects.changed.subscribe(({ type, path, object }) => {
      if (type !== "ADDED" || !path.startsWith(CSRS)) return;
      this.requests.push({ name: object.metadata.name, atMs: time.elapsedMs, user: object.spec.username });
      time.after(100, () => this.#decide(object, this.policy));
    });
    time.every(MINUTE, () => this.#collect());
  }

  /** Approves what is pending, and whatever comes later. */
  approveAll(): void {
    this.policy = "approve";
    for (const csr of this.server.objects.under(CSRS)) if (!csr.status) this.#decide(csr, "approve");
  }

  #decide(csr: Json, verdict: Verdict): void {
    const { objects } = this.server;
    const path = `${CSRS}/${csr.metadata.name}`;
    if (verdict === "ignore" || objects.get(path)?.status) return;
    if (verdict === "delete") return void objects.delete(path);
    const types = { approve: ["Approved"], deny: ["Denied"], fail: ["Approved", "Failed"] }[verdict];
    const lastUpdateTime = formatTime(this.time.dateMs);
    objects.patch(path, { status: { conditions: types.map((type) => ({ type, status: "True", lastUpdateTime })) } });
    if (verdict !== "approve") return;
    const der = Buffer.from(atob(csr.spec.request).replace(/-----.*-----/g, ""), "base64");
    const keyAt = der.indexOf(P256_PREFIX);
    const user = der.toString("latin1", der.indexOf("system:node:"), keyAt);
    const certificate = btoa(this.authority.sign(user, der.subarray(keyAt, keyAt + 91), this.lifeMs));
    objects.patch(path, { status: { certificate } });
  }

  #collect(): void {
    for (const { metadata, status } of this.server.objects.under(CSRS)) {
      const decidedMs = Date.parse(status?.conditions[0].lastUpdateTime);
      if (this.time.dateMs - decidedMs > HOUR) this.server.objects.delete(`${CSRS}/${metadata.name}`);
    }
  }
}
