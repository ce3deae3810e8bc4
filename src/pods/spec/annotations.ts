/** What a container carries, so that an agent that starts afresh can adopt it. These names must never change. */
export const ANNOTATION = {
  image: "limpet/image",
  crashes: "limpet/crashes",
  devices: "limpet/devices",
  grace: "io.kubernetes.pod.terminationGracePeriod",
} as const;
