/** Every command, once. Each is loaded when it is asked for, so the agent pays no memory for the others. */
import type { System } from "../system/system.ts";

export interface CliCommand {
  /** What `limpet COMMAND --help` prints. */
  HELP: string;
  /** Resolves to the exit code. */
  run(argv: string[], system: System): Promise<number>;
}

export const COMMANDS: Record<string, { summary: string; load(): Promise<CliCommand> }> = {
  join: { summary: "Get a node certificate with a bootstrap token", load: () => import("./join.ts") },
  install: { summary: "Run limpet as a systemd service, or change its settings", load: () => import("./install.ts") },
  wait: { summary: "Wait until the agent is healthy, or Ready", load: () => import("./wait.ts") },
  status: { summary: "Show what the running agent knows", load: () => import("./status.ts") },
  events: { summary: "Show what has happened on this device", load: () => import("./events.ts") },
  logs: { summary: "Print a container's log, with no cluster", load: () => import("./logs.ts") },
  report: { summary: "Write one archive for finding a fault", load: () => import("./report.ts") },
  upgrade: { summary: "Fetch, verify and install a signed release", load: () => import("./upgrade.ts") },
  reset: { summary: "Remove the pods, and forget the cluster", load: () => import("./reset.ts") },
  uninstall: { summary: "Remove the service and its binary", load: () => import("./uninstall.ts") },
  gateway: { summary: "In the cluster, carry logs and exec to devices behind NAT", load: () => import("./gateway.ts") },
};
