import { withDeadline } from "./async.ts";
import type { Libc } from "./libc.ts";
import type { System } from "./system.ts";

export type Notify = (assignments: string[]) => void;

/** systemd's notification protocol, or `undefined` when not run by systemd. Without FFI, `systemd-notify` sends. */
export function systemdNotifier(system: System, libc: Libc | undefined, signal: AbortSignal): Notify | undefined {
  const address = system.env.NOTIFY_SOCKET;
  if (!address) return undefined;
  return (assignments) => {
    if (libc?.sendDatagram(address, assignments.join("\n"))) return;
    const command = { argv: ["systemd-notify", ...assignments], env: system.env, maxOutputBytes: 4096 };
    const late = (): Error => new Error("systemd-notify hangs");
    withDeadline(system.clock, 5000, signal, late, (own) => system.run(command, own)).catch(() => {});
  };
}
