/** An exec credential plugin. */
import { sleep, Topic } from "../../../src/system/async.ts";
import type { Clock } from "../../../src/system/clock.ts";
import type { Outcome, Run } from "../../../src/system/subprocess.ts";
import { formatTime } from "../../../src/values/time.ts";
import type { Authority, Grant } from "./authority.ts";
import { systemError } from "./disk.ts";
import { DAY } from "./time.ts";

export const EXEC_API = "client.authentication.k8s.io/v1";
export const PLUGIN_FAULTS = ["fails", "hangs", "prints junk", "is missing", "repeats itself"] as const;

export class Plugin {
  fault: (typeof PLUGIN_FAULTS)[number] | undefined;
  readonly started = new Topic();
  running = 0;
  /** It states its credential's end as the device's time plus the lifetime. */
  usesDeviceClock = false;
  /** What it last handed out. */
  latest: Grant | undefined;
  #output = "";

  constructor(
    private readonly authority: Authority,
    private readonly user: string,
    private readonly gives: "token" | "certificate",
    public lifeMs: number,
  ) {}

  runner(clock: Clock): Run {
    return async (_command, signal, onStderr): Promise<Outcome> => {
      const { fault } = this;
      this.started.publish();
      if (fault === "is missing") throw systemError("ENOENT");
      this.running++;
      await sleep(clock, fault === "hangs" ? DAY : 150, signal).finally(() => this.running--);
      if (fault === "fails") onStderr?.("the vault is sealed");
      if (!fault) this.#issue(clock);
      const stdout = fault === "prints junk" ? "secret-token-in-junk {" : this.#output;
      return { exit: fault === "fails" ? 1 : 0, stdout, overflowed: false };
    };
  }

  #issue(clock: Clock): void {
    const { authority, user, lifeMs } = this;
    const pair = this.gives === "certificate" ? authority.pair(user, lifeMs) : undefined;
    const token = pair ? undefined : authority.token(user, lifeMs);
    this.latest = authority.grants.get(pair?.cert ?? token ?? "");
    const expirationTimestamp = this.usesDeviceClock
      ? formatTime(clock.wallMs() + lifeMs)
      : token && formatTime(this.latest?.expiresMs ?? 0);
    const status = { token, expirationTimestamp, clientCertificateData: pair?.cert, clientKeyData: pair?.key };
    this.#output = JSON.stringify({ apiVersion: EXEC_API, kind: "ExecCredential", status });
  }
}
