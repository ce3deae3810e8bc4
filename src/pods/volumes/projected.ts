/** The volumes whose files limpet writes: configMap, secret, downwardAPI and projected. */

import type { ProjectedFile } from "../host/host.ts";
import type { Content } from "../spec/environment.ts";
import { downwardValue } from "../spec/environment.ts";
import { own } from "../spec/fields.ts";
import type { Projection, Volume } from "../spec/pod.ts";
import { userOf } from "../spec/security.ts";
import { plannedContainers, projectionOf, referenceIn } from "../spec/traits.ts";
import { emptyDir, makeFolder } from "./empty-dir.ts";
import type { VolumeEnvironment, VolumeKind } from "./kind.ts";

function dataAt({ text, binary }: Content, key: string): Pick<ProjectedFile, "data" | "encoding"> {
  const plain = own(text, key);
  return plain === undefined ? { data: own(binary, key), encoding: "base64" } : { data: plain };
}

async function filesOf(
  volume: Volume,
  source: Projection,
  defaultMode: number,
  { handle, inputs, tokens, certificates, warn }: VolumeEnvironment,
  signal: AbortSignal,
): Promise<ProjectedFile[]> {
  const { pod } = handle;
  if (source.serviceAccountToken || source.clusterTrustBundle || source.podCertificate) {
    const users = new Set(plannedContainers(pod).map((container) => userOf(pod, container)));
    const [owner] = users.size === 1 ? users : [];
    const mode = owner === undefined && pod.spec.securityContext?.fsGroup === undefined ? defaultMode : 0o600;
    if (!source.serviceAccountToken)
      return (await certificates.filesOf(volume.name, source, warn, signal)).map((file) => ({ ...file, mode, owner }));
    const data = await tokens.get(volume.name, source.serviceAccountToken, warn, signal);
    return [{ path: source.serviceAccountToken.path, data, mode, owner }];
  }
  const reference = referenceIn(source.configMap, source.secret);
  if (!reference) {
    return (source.downwardAPI?.items ?? []).map((item) => ({
      path: item.path,
      data: downwardValue(pod, item, handle.downwardValues()),
      mode: item.mode ?? defaultMode,
    }));
  }
  const content = await inputs.read(reference, signal);
  if (!content) return [];
  const chosen = (source.configMap ?? source.secret)?.items ?? [];
  const all = Object.keys({ ...content.text, ...content.binary }).map((key) => ({ key, path: key, mode: undefined }));
  return (chosen.length > 0 ? chosen : all).flatMap(({ key, path, mode = defaultMode }) => {
    const file = { path, mode, ...dataAt(content, key) };
    if (file.data === undefined && !reference.optional)
      throw new Error(`${reference.kind} "${reference.name}" has no key ${key}`);
    return file.data === undefined ? [] : [file];
  });
}

export const projected: VolumeKind = {
  ...emptyDir,
  locate: async (...args) => ({ ...(await emptyDir.locate(...args)), readOnly: true, isProjected: true }),
  async setUp(volume, environment, signal): Promise<void> {
    const { handle, mounts, written, swapping, warn } = environment;
    const path = handle.layout.volume(volume.name);
    const { sources = [], defaultMode = 0 } = projectionOf(volume) ?? {};
    const [made, files] = await Promise.allSettled([
      makeFolder(volume, !volume.configMap, environment),
      Promise.all(sources.map((source) => filesOf(volume, source, defaultMode, environment, signal))),
    ]);
    if (made.status === "rejected") throw made.reason;
    if (files.status === "fulfilled") {
      const wanted = files.value.flat();
      if (Bun.deepEquals(wanted, written.get(volume.name))) return;
      written.delete(volume.name);
      const endTurn = await swapping.take(signal);
      await mounts.project(path, wanted, handle.pod.spec.securityContext?.fsGroup).finally(endTurn);
      return void written.set(volume.name, wanted);
    }
    // What an earlier run of the agent wrote is still there, and still good.
    if (!(await mounts.isProjected(path))) throw files.reason;
    warn(files.reason);
  },
};
