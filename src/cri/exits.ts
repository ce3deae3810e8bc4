/** The streams by which a runtime tells of a container's exit. */
import { enumeration, message, repeated, string } from "./codec.ts";

const Subscription = message({ filters: [1, repeated(string)] });
/** containerd's Envelope, around a protobuf Any, around its TaskDelete. */
const TaskDeleted = message({ event: [4, message({ value: [2, message({ id: [1, string] })] })] });
const ContainerEvent = message({ id: [1, string], type: [2, enumeration("created", "started", "stopped", "other")] });

export type ExitSource = "containerd" | "cri";

interface Stream {
  path: string;
  request: Uint8Array;
  exitedId(message: Uint8Array): string | undefined;
}

export const EXIT_SOURCES: Record<ExitSource, Stream> = {
  // containerd 1.6 lacks CRI's stream, and every version serves its own on the same socket. It deletes a container's
  // task as soon as that has exited. The topic /tasks/exit would also tell of every exec probe.
  containerd: {
    path: "/containerd.services.events.v1.Events/Subscribe",
    request: Subscription.encode({ filters: ['namespace=="k8s.io",topic=="/tasks/delete"'] }),
    exitedId: (bytes) => TaskDeleted.decode(bytes).event.value.id,
  },
  cri: {
    path: "/runtime.v1.RuntimeService/GetContainerEvents",
    request: new Uint8Array(),
    exitedId(bytes: Uint8Array): string | undefined {
      const { id, type } = ContainerEvent.decode(bytes);
      return type === "stopped" ? id : undefined;
    },
  },
};
