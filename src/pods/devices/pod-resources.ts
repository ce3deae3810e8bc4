/** The pod resources API (pkg/apis/podresources in kubernetes/kubelet): which container has which device. */
import { type Encodable, message, repeated, string } from "../../cri/codec.ts";
import { GRPC, GrpcError } from "../../grpc/protocol.ts";
import { quote } from "../../values/invalid.ts";
import type { PodRecord } from "../checkpoint/record.ts";
import { isSidecar } from "../spec/traits.ts";
import type { DeviceManager } from "./device-manager.ts";

const Devices = repeated(message({ resource: [1, string], ids: [2, repeated(string)] }));
const PodResources = message({
  name: [1, string],
  namespace: [2, string],
  containers: [3, repeated(message({ name: [1, string], devices: [2, Devices] }))],
});
export const ListReply = message({ pods: [1, repeated(PodResources)] });
export const AllocatableReply = message({ devices: [1, Devices] });
export const GetRequest = message({ name: [1, string], namespace: [2, string] });
export const GetReply = message({ pod: [1, PodResources] });

function resourcesOf({ pod: { metadata, spec }, devices = [] }: PodRecord): Encodable<typeof PodResources> {
  const containers = [...(spec.initContainers ?? []).filter(isSidecar), ...spec.containers].map(({ name }) => ({
    name,
    devices: devices.filter(({ container, ids }) => container === name && ids.length > 0),
  }));
  return { name: metadata.name, namespace: metadata.namespace, containers };
}

/** `pods` are those that may hold devices now. */
export function answerPodResources(
  path: string,
  request: Buffer,
  pods: PodRecord[],
  manager: DeviceManager | undefined,
): Uint8Array {
  switch (path) {
    case "/v1.PodResourcesLister/List":
    case "/v1alpha1.PodResourcesLister/List":
      return ListReply.encode({ pods: pods.map(resourcesOf) });
    case "/v1.PodResourcesLister/GetAllocatableResources": {
      const devices = (manager?.healthy() ?? []).flatMap(([resource, ids]) =>
        ids.length > 0 ? { resource, ids } : [],
      );
      return AllocatableReply.encode({ devices });
    }
    case "/v1.PodResourcesLister/Get": {
      const { name, namespace } = GetRequest.decode(request);
      const found = pods.findLast(
        ({ pod: { metadata } }) => metadata.name === name && metadata.namespace === namespace,
      );
      if (!found) throw new GrpcError(GRPC.notFound, `pod ${quote(name)} in namespace ${quote(namespace)} not found`);
      return GetReply.encode({ pod: resourcesOf(found) });
    }
    default:
      throw new GrpcError(GRPC.unimplemented, `unknown method ${quote(path)}`);
  }
}
