import { parseArguments, refusePositionals } from "../config/arguments.ts";
import { ConfigError } from "../config/config-error.ts";
import { SETTING_FLAGS } from "../config/settings.ts";
import { awaited, type StatusReport } from "../health/status-report.ts";
import { readStatus } from "../report/device-state.ts";
import { messageOf, oneLine } from "../system/errors.ts";
import type { System } from "../system/system.ts";
import { formatDuration } from "../values/duration.ts";
import { formatBytes } from "../values/quantity.ts";
import { aligned, type Paint, painter, wantsJson } from "./output.ts";

export const HELP = `Usage: limpet status [--output json]

Shows what the running agent knows: its Node, connection, credential, data use, pods and problems.
It fails only if no agent answers. If several agents run, choose one with its --healthz-port.
`;

function listed(...parts: (string | false | null | undefined)[]): string {
  return parts.filter(Boolean).join(", ");
}

const PURPOSE_NAMES: Record<string, string> = {
  node: "Node",
  configMapsAndSecrets: "ConfigMaps and Secrets",
  events: "Events",
};

function purposeRows({ byPurpose }: StatusReport["bytes"]): string[][] {
  const parts = Object.entries(byPurpose).map(
    ([name, count]) => `${PURPOSE_NAMES[name] ?? name} ${formatBytes(count)}`,
  );
  return parts.length > 0 ? [["Data went to", listed(...parts)]] : [];
}

function uplinkRows({ uplink }: StatusReport["bytes"]): string[][] {
  if (!uplink) return [];
  const month = formatBytes(uplink.projectedPerMonth);
  return [["Whole device", `about ${month} per month on ${uplink.interface}, with image pulls, pods and all else`]];
}

function endpointRows({ endpoints }: StatusReport["connection"]): string[][] {
  if (endpoints.length < 2) return [];
  return endpoints.map(({ server, state, lastFailure }) => [
    "Endpoint",
    listed(server, lastFailure ? `failed at ${lastFailure.at}: ${lastFailure.message}` : state.replace("-", " ")),
  ]);
}

function summary({ node, connection, heartbeat, credential, bytes, ...agent }: StatusReport): string[][] {
  // Only the API server can say that there is no Node.
  const unseen = credential.source && !connection.connected ? "state unknown while offline" : "not registered";
  const state = node.registered ? (agent.ready ? "Ready" : "not Ready") : unseen;
  const causes = Object.entries(connection.reconnectCauses).flatMap(([cause, count]) =>
    count > 0 ? [`${count} ${cause}`] : [],
  );
  const link = connection.connected
    ? listed(
        connection.protocol === "h2" ? "HTTP/2" : "HTTP/1.1",
        `since ${connection.since}`,
        `round trip ${connection.roundTripMs} ms`,
        connection.smallSegments && "in small packets",
      )
    : "not connected";
  const last = connection.lastReconnect;
  const month = bytes.projectedPerMonth;
  const who = listed(
    credential.subject,
    `source ${credential.source}`,
    credential.nextRenewalAt && `renews ${credential.nextRenewalAt}`,
  );
  const noLimit = credential.source === "exec" ? "no limit: the plugin gets a new credential" : "no known limit";
  return [
    ["Node", listed(node.name, state, node.cordoned && "cordoned", ...node.addresses)],
    [
      "Agent",
      listed(`limpet ${agent.version}`, `up ${formatDuration(agent.uptimeSeconds * 1000)}`, !agent.healthy && "STUCK"),
    ],
    ["Connection", listed(connection.server, link)],
    ...endpointRows(connection),
    [
      "Last heartbeat",
      listed(
        heartbeat.ageMs === null ? "never" : `${formatDuration(heartbeat.ageMs)} ago`,
        `every ${formatDuration(heartbeat.intervalMs)}`,
      ),
    ],
    ["Reconnects", last ? `${connection.reconnects} (${causes.join(", ")}), last at ${last.at}` : "none"],
    ["Credential", credential.source ? listed(!credential.valid && "NOT VALID", who) : "none"],
    ["Can stay off until", credential.valid ? (credential.canStayOffUntil ?? noLimit) : "it needs a credential first"],
    [
      "Data used",
      listed(
        `${formatBytes(bytes.sent + bytes.received)} by limpet`,
        month === null ? "too early for a figure per month" : `about ${formatBytes(month)} per month at its usual rate`,
      ),
    ],
    ...purposeRows(bytes),
    ...uplinkRows(bytes),
  ];
}

function podRows({ pods }: StatusReport): string[][] {
  const rows = pods.map(({ namespace, name, phase, ready, restarts, offline, toleratesOutageSeconds: seconds }) => [
    `${namespace}/${name}`,
    listed(phase, phase === "Running" && !ready && "not ready"),
    String(restarts),
    seconds === null ? "never" : formatDuration(seconds * 1000),
    offline.survives ? "yes" : `${offline.starts ? "maybe" : "no"}: ${offline.reason}`,
  ]);
  return rows.length > 0
    ? [["POD", "STATE", "RESTARTS", "EVICTED AFTER OUTAGE OF", "SURVIVES AN OFFLINE REBOOT"], ...rows]
    : [];
}

function rolloutRows({ pulls, pods }: StatusReport): string[][] {
  const pullRows = pulls.map(({ image, state, bytes, totalBytes }) => {
    const share = `${Math.floor((100 * bytes) / totalBytes)}%, ${formatBytes(bytes)} of ${formatBytes(totalBytes)}`;
    return ["Pulling", listed(image, totalBytes > 0 && share, state !== "pulling" && state)];
  });
  const notes = pods.flatMap(({ namespace, name, message }) => (message ? [[`${namespace}/${name}`, message]] : []));
  return [...pullRows, ...notes];
}

function renderStatus(report: StatusReport, paint: Paint): string {
  const table = (rows: string[][]): string =>
    aligned(rows)
      .map((row) => `${row.join("  ")}\n`)
      .join("");
  const problems = report.problems.map(
    ({ code, severity, message, remedy, since }) =>
      `${paint(severity === "error" ? "red" : "yellow", oneLine(code))} since ${oneLine(since)}\n  ${oneLine(message)}\n  ${oneLine(remedy)}\n`,
  );
  const verdict = report.ready ? "No problems.\n" : `Not Ready: ${awaited(report)}.\n`;
  return [table(summary(report)), table(podRows(report)), table(rolloutRows(report)), problems.join("") || verdict]
    .filter(Boolean)
    .join("\n");
}

/** `limpet status`: what the running agent knows. It fails only if no agent answers. */
export async function run(argv: string[], system: System): Promise<number> {
  const args = parseArguments(argv, { ...SETTING_FLAGS, output: "value" });
  refusePositionals(args);
  const json = wantsJson(args);
  try {
    const { report, raw } = await readStatus(args, system);
    system.stdout(json ? `${JSON.stringify(raw, null, 2)}\n` : renderStatus(report, painter(system)));
    return 0;
  } catch (error) {
    if (error instanceof ConfigError) throw error;
    system.stderr(
      `limpet: ${messageOf(error)}. See whether it runs (systemctl status limpet), or try: sudo limpet --once\n`,
    );
    return 1;
  }
}
