import * as v from "valibot";
import { ServiceSchema } from "../../../src/network/service.ts";

export function service(name, spec = {}, status = undefined) {
  const ports = [{ name: "web", protocol: "TCP", port: 80, targetPort: "web" }];
  const metadata = { namespace: "site", name, uid: name };
  return v.parse(ServiceSchema, {
    metadata,
    spec: { clusterIPs: ["10.96.0.5"], selector: { app: "a" }, ports, ...spec },
    status,
  });
}

export function localPod(last, fields = {}) {
  return {
    namespace: "site",
    name: `pod-${last}`,
    labels: { app: "a" },
    hostNetwork: false,
    ips: [`172.16.213.${last}`],
    namedPorts: [{ name: "web", protocol: "TCP", containerPort: 8080 }],
    hostPorts: [],
    isReady: true,
    isTerminating: false,
    containerIds: [],
    ...fields,
  };
}
