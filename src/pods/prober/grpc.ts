import { int32, message, string } from "../../cri/codec.ts";
import { GrpcChannel } from "../../grpc/client.ts";
import type { Clock } from "../../system/clock.ts";

const SERVING = 1;
const HealthRequest = message({ service: [1, string] });
const HealthReply = message({ status: [1, int32] });

/** Throws unless the service is SERVING. */
export async function probeGrpc(
  host: string,
  port: number,
  service: string,
  timeoutMs: number,
  clock: Clock,
  signal: AbortSignal,
): Promise<void> {
  const channel = new GrpcChannel({ host, port }, clock);
  try {
    const reply = await channel.call(
      "/grpc.health.v1.Health/Check",
      HealthRequest.encode({ service }),
      timeoutMs,
      signal,
    );
    const { status } = HealthReply.decode(reply);
    if (status !== SERVING) throw new Error(`service unhealthy (responded with status ${status})`);
  } finally {
    channel.close();
  }
}
