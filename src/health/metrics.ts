import { family, type Sample } from "../values/prometheus.ts";
import type { StatusReport } from "./status-report.ts";

function countsBy(label: string, values: string[]): Sample[] {
  return [...new Set(values)].map((value) => [{ [label]: value }, values.filter((other) => other === value).length]);
}

/** The status report in Prometheus's text format. The names are a public interface. */
export function renderMetrics(report: StatusReport, residentBytes: number): string {
  const { connection, credential, heartbeat, bytes } = report;
  const seconds = (time: string | null): number | null => (time ? Date.parse(time) / 1000 : null);
  const identity = { source: credential.source ?? "", subject: credential.subject ?? "" };
  const causes = Object.entries(connection.reconnectCauses).map(([cause, count]): Sample => [{ cause }, count]);
  const purposes = Object.entries(bytes.byPurpose).map(([purpose, count]): Sample => [{ purpose }, count]);
  const endpoints = connection.endpoints.map(({ server, state }): Sample => [{ server, state }, 1]);
  // biome-ignore format: one metric a line reads as a table
  return [
    family("limpet_build_info", "The agent's version.", [[{ version: report.version }, 1]]),
    family("limpet_healthy", "Whether /healthz passes.", report.healthy),
    family("limpet_ready", "Whether /readyz passes.", report.ready),
    family("limpet_uptime_seconds", "Time since the agent started.", report.uptimeSeconds),
    family("limpet_problems", "Current problems, by code.", countsBy("code", report.problems.map(({ code }) => code))),
    family("limpet_connected", "Whether there is a connection to the API server.", connection.connected),
    family("limpet_open_sockets", "Sockets to the API server.", connection.openSockets),
    family("limpet_reconnects_total", "Connections replaced, by cause.", causes),
    family("limpet_heartbeat_round_trip_seconds", "Recent round trip of a heartbeat.", connection.roundTripMs / 1000),
    family("limpet_lease_renewals_total", "Lease renewals that succeeded.", heartbeat.renewals),
    family("limpet_lease_renewal_failures_total", "Heartbeats that failed.", heartbeat.failures),
    family("limpet_lease_renewal_timestamp_seconds", "When the Lease was last renewed.", seconds(heartbeat.lastRenewalAt)),
    family("limpet_credential_info", "The credential in use; 0 if it is not valid.", [[identity, credential.valid]]),
    family("limpet_credential_expiry_timestamp_seconds", "When the credential expires.", seconds(credential.expiresAt)),
    family("limpet_credential_renewal_timestamp_seconds", "When it will next be renewed.", seconds(credential.nextRenewalAt)),
    family("limpet_credential_rotations_total", "Credentials replaced.", credential.rotations),
    family("limpet_api_sent_bytes_total", "Bytes sent to the API server, with TCP and IP headers.", bytes.sent),
    family("limpet_api_received_bytes_total", "Bytes received from it, with TCP and IP headers.", bytes.received),
    family("limpet_api_bytes_total", "Bytes sent and received, by what they were for.", purposes),
    family("limpet_api_endpoint_info", "Each API server, and whether it is in use, on standby or has failed.", endpoints),
    family("limpet_pods", "Pods, by phase.", countsBy("phase", report.pods.map(({ phase }) => phase))),
    family("limpet_image_pull_bytes", "How much of each image that is being pulled has arrived.", report.pulls.map(({ image, bytes }): Sample => [{ image }, bytes])),
    family("limpet_image_pull_size_bytes", "The size of each such image; 0 if it is not known.", report.pulls.map(({ image, totalBytes }): Sample => [{ image }, totalBytes])),
    family("process_resident_memory_bytes", "The agent's resident memory.", residentBytes),
  ].join("");
}
