import type { ReplyOf } from "../../cri/runtime.ts";
import type { Run } from "../plan/runtime-state.ts";
import { ANNOTATION } from "../spec/annotations.ts";

/** A kubelet mounts into each container some files from its folder for the pod. */
export function kubeletsFiles(
  uid: string,
  { annotations, mounts }: ReplyOf<"ContainerStatus">["status"],
): Run["kubelet"] {
  if (annotations[ANNOTATION.image] !== undefined) return undefined;
  const paths = mounts.map(({ hostPath }) => hostPath);
  const own = paths.map((path) =>
    /^(\/.*\/pods\/([^/]+))\/(volumes\/|volume-subpaths\/|containers\/|etc-hosts$)/.exec(path),
  );
  const folder = own.find((match) => match?.[2] === uid)?.[1];
  return folder
    ? { folder, terminationFile: paths.find((path) => path.startsWith(`${folder}/containers/`)) }
    : undefined;
}
