/** The part of a Service that the device needs. It is stored in the same shape. */
import * as v from "valibot";

/** These go into firewall rules, so nothing else may pass. */
export const Ip = v.pipe(v.string(), v.ip());
export const Port = v.pipe(v.number(), v.integer(), v.minValue(1), v.maxValue(65535));
export const Protocol = v.picklist(["TCP", "UDP", "SCTP"]);
export type Protocol = v.InferOutput<typeof Protocol>;

/** One Service with an odd value, such as an address with leading zeros, must not hide all the others. */
const lenient = <T>(schema: v.GenericSchema<unknown, T>): v.GenericSchema<unknown, T | undefined> =>
  v.fallback(v.optional(schema), undefined);
const Ips = v.pipe(
  v.array(v.string()),
  v.filterItems((text) => v.is(Ip, text)),
);

export const ServiceSchema = v.object({
  metadata: v.object({ namespace: v.string(), name: v.string(), uid: v.string() }),
  spec: v.object({
    /** Empty for a headless Service. */
    clusterIPs: lenient(Ips),
    externalIPs: lenient(Ips),
    externalName: lenient(v.string()),
    selector: lenient(v.record(v.string(), v.string())),
    ports: lenient(
      v.array(
        v.object({
          name: lenient(v.string()),
          protocol: Protocol,
          port: Port,
          targetPort: lenient(v.union([Port, v.string()])),
          nodePort: lenient(Port),
        }),
      ),
    ),
    publishNotReadyAddresses: lenient(v.boolean()),
    /** The API server sets it exactly when sessionAffinity is ClientIP. */
    sessionAffinityConfig: lenient(
      v.object({ clientIP: v.object({ timeoutSeconds: v.pipe(v.number(), v.integer(), v.minValue(1)) }) }),
    ),
  }),
  status: lenient(
    v.object({
      loadBalancer: v.object({ ingress: v.array(v.object({ ip: lenient(Ip), hostname: lenient(v.string()) })) }),
    }),
  ),
});

export type Service = v.InferOutput<typeof ServiceSchema>;
export type ServicePortSpec = NonNullable<Service["spec"]["ports"]>[number];

export function serviceName({ metadata }: Service): string {
  return `${metadata.namespace}/${metadata.name}`;
}

export const API_SERVICE = "default/kubernetes";
