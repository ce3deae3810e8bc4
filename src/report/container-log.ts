/** Finds a container's log on the device's disk, where it lies as NAMESPACE_POD_UID/CONTAINER/ATTEMPT.log. */
import { readdir, stat } from "node:fs/promises";
import { join } from "node:path";
import * as v from "valibot";
import { orMissing } from "../system/disk.ts";
import { closest, quote } from "../values/invalid.ts";

const ContainerStatuses = v.optional(
  v.array(v.object({ name: v.string(), restartCount: v.number(), state: v.record(v.string(), v.unknown()) })),
  [],
);
/** The agent's `/pods`. The disk alone does not say which container is first, or whether it runs. */
export const PodList = v.object({
  items: v.array(
    v.object({
      metadata: v.object({ uid: v.string(), annotations: v.optional(v.record(v.string(), v.string()), {}) }),
      spec: v.object({ containers: v.array(v.object({ name: v.string() })) }),
      status: v.optional(
        v.object({
          containerStatuses: ContainerStatuses,
          initContainerStatuses: ContainerStatuses,
          ephemeralContainerStatuses: ContainerStatuses,
        }),
      ),
    }),
  ),
});
export type KnownPod = v.InferOutput<typeof PodList>["items"][number];

export interface PodLogs {
  /** As NAMESPACE/POD. */
  name: string;
  uid: string;
  folder: string;
}

async function namesIn(folder: string): Promise<string[]> {
  return ((await orMissing(readdir(folder))) ?? []).sort();
}

/** A name with no namespace means the pod in `default`, or else the only one of that name. */
export async function findPodLogs(podLogsDir: string, wanted: string, known: KnownPod[]): Promise<PodLogs> {
  const all = (await namesIn(podLogsDir)).flatMap((entry): PodLogs[] => {
    const [namespace, pod, uid] = entry.split("_");
    return uid ? [{ name: `${namespace}/${pod}`, uid, folder: join(podLogsDir, entry) }] : [];
  });
  const exact = all.filter(({ name }) => name === wanted || name === `default/${wanted}`);
  const found = exact.length > 0 ? exact : all.filter(({ name }) => name.endsWith(`/${wanted}`));
  const namesOf = (pods: PodLogs[]): string[] => [...new Set(pods.map(({ name }) => name))];
  if (namesOf(found).length > 1)
    throw new Error(`several pods have that name. Give one of: ${namesOf(found).join(", ")}`);
  const current = found.find(({ uid }) => known.some(({ metadata }) => metadata.uid === uid));
  const changedMs = new Map<PodLogs, number>();
  for (const pod of found) changedMs.set(pod, (await stat(pod.folder)).mtimeMs);
  const [newest] = found.sort((a, b) => (changedMs.get(b) ?? 0) - (changedMs.get(a) ?? 0));
  if (newest) return current ?? newest;
  const meant = closest(wanted, namesOf(all));
  const others = all.length > 0 ? `These have: ${namesOf(all).join(", ")}` : `${podLogsDir} holds none.`;
  throw new Error(`no pod ${quote(wanted)} has logs on this device. ${meant ? `Did you mean ${meant}?` : others}`);
}

/** With none named, it is the one that kubectl would take. */
export async function chooseContainer(
  pod: PodLogs,
  wanted: string | undefined,
  known: KnownPod | undefined,
): Promise<string> {
  const names = await namesIn(pod.folder);
  const usual =
    known?.metadata.annotations["kubectl.kubernetes.io/default-container"] ?? known?.spec.containers[0]?.name;
  const name = wanted ?? (names.length === 1 ? names[0] : usual);
  if (name && names.includes(name)) return name;
  if (names.length === 0) throw new Error(`no container of ${pod.name} has started yet. See why: limpet events`);
  const why = wanted ? `has no log of a container ${quote(wanted)}` : "has several containers";
  throw new Error(`${pod.name} ${why}. Give -c with one of: ${names.join(", ")}`);
}

/** The numbers of the runs that have a log, newest first. */
export async function attemptsIn(folder: string): Promise<number[]> {
  const attempts = (await namesIn(folder)).flatMap((name) => /^(\d+)\.log/.exec(name)?.[1] ?? []).map(Number);
  return [...new Set(attempts)].sort((a, b) => b - a);
}

/** `waiting`, `running` or `terminated`. */
export function stateOf(pod: KnownPod | undefined, container: string): string | undefined {
  const status = Object.values(pod?.status ?? {})
    .flat()
    .find(({ name }) => name === container);
  return status && Object.keys(status.state)[0];
}
