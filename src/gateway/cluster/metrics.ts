import { VERSION } from "../../system/version.ts";
import { family, type Sample } from "../../values/prometheus.ts";

export class Counts {
  /** Open, or being opened. */
  tunnels = 0;
  strangers = 0;
  /** What became of the connections to devices' ports. */
  readonly calls = { tunnelled: 0, offline: 0, timedOut: 0, limited: 0, notTls: 0 };
  readonly bytes = { toDevice: 0, fromDevice: 0 };
  readonly proofs = { accepted: 0, refused: 0 };
}

export interface Gauges {
  isReady: boolean;
  waiting: number;
  ports: { assigned: number; free: number };
}

/** Anybody who can reach the gateway can read these, so they name no node. */
export function metricsText(counts: Counts, { isReady, waiting, ports }: Gauges): string {
  const by = (label: string, values: Record<string, number>): Sample[] =>
    Object.entries(values).map(([key, value]) => [{ [label]: key }, value]);
  return [
    family("limpet_gateway_build_info", "The gateway's version.", [[{ version: VERSION }, 1]]),
    family("limpet_gateway_ready", "Whether it has read the Nodes and its ports.", isReady),
    family("limpet_gateway_devices", "Devices that hold a stream.", waiting),
    family("limpet_gateway_ports", "The ports of the range.", by("state", ports)),
    family("limpet_gateway_tunnels", "Tunnels that are open or being opened.", counts.tunnels),
    family("limpet_gateway_calls_total", "Connections to devices' ports.", by("result", counts.calls)),
    family("limpet_gateway_tunnel_bytes_total", "Bytes that tunnels have carried.", by("direction", counts.bytes)),
    family("limpet_gateway_proofs_total", "Devices' proofs of their names.", by("result", counts.proofs)),
  ].join("");
}
