/** Which images pods have started on this device, and in what order. */
import type { Image } from "../../cri/messages.ts";
import { Topic } from "../../system/async.ts";
import type { Container, Pod } from "../spec/pod.ts";
import type { ImageFile } from "./image-file.ts";
import { canonicalName, repositoryOf } from "./names.ts";

export interface ImageChange {
  /** Like `Pod/NAMESPACE/NAME`. */
  object: string;
  message: string;
}

const MAX_IMAGES = 500;
const MAX_CONTAINERS = 200;

/** What the pods that replace each other have in common. A node may not read their owners, so it goes by their names. */
function workloadOf({ metadata: { namespace, name, ownerReferences, labels } }: Pod): string {
  const [owner] = ownerReferences ?? [];
  if (owner?.kind === "ReplicaSet")
    return `${namespace}/${owner.kind}/${owner.name.replace(`-${labels["pod-template-hash"]}`, "")}`;
  if (owner?.kind === "Job") return `${namespace}/${owner.kind}/${owner.name.replace(/-\d{8}$/, "")}`;
  return owner?.kind === "DaemonSet" ? `${namespace}/${owner.kind}/${owner.name}` : `${namespace}/Pod/${name}`;
}

const shortId = (id: string): string => id.replace("sha256:", "").slice(0, 12);

export class ImageUse {
  readonly changed = new Topic<ImageChange>();

  constructor(private readonly file: Pick<ImageFile, "state" | "save">) {}

  /** The container's start waits for no write, and a restart makes none. */
  noteStart(pod: Pod, container: Container, image: Image): void {
    this.#note(pod, container, image);
    void this.file.save();
  }

  #note(pod: Pod, container: Container, { id }: Image): void {
    const { state } = this.file;
    const { namespace, name } = pod.metadata;
    const podCreatedAt = pod.metadata.creationTimestamp ?? "";
    const isFirstUse = !state.started.includes(id);
    if (isFirstUse) state.started = [...state.started, id].slice(-MAX_IMAGES);
    const key = `${workloadOf(pod)}/${container.name}`;
    const last = state.containers.find((each) => each.key === key);
    const { image } = container;
    const isRenamed = last && canonicalName(last.image) !== canonicalName(image);
    // An old pod may restart beside its replacement.
    if (last && (podCreatedAt < last.podCreatedAt || (!isRenamed && last.id === id))) return;
    const others = state.containers.filter((each) => each !== last);
    state.containers = [...others, { key, image, id, podCreatedAt }].slice(-MAX_CONTAINERS);
    if (!last && !isFirstUse) return;
    const before = last ? `, in place of "${last.image}" (${shortId(last.id)})` : ", which is new on the device";
    const message = `Container ${container.name} starts with image "${image}" (${shortId(id)})${before}`;
    this.changed.publish({ object: `Pod/${namespace}/${name}`, message });
  }

  /** Whether pods have run the image, and have gone on to another version of it that is among `inUse`. */
  isSuperseded(image: Image, inUse: Image[]): boolean {
    const { started } = this.file.state;
    const position = started.indexOf(image.id);
    const later = inUse.filter(({ id }) => position >= 0 && started.indexOf(id) > position);
    const repositories = new Set(later.flatMap((it) => [...it.repoTags, ...it.repoDigests]).map(repositoryOf));
    return image.repoTags.some((tag) => repositories.has(repositoryOf(tag)));
  }
}
