import { expect, test } from "bun:test";
import { ImageGarbageCollector } from "../../../../src/pods/images/garbage-collector.ts";
import { silentLog } from "../../../../src/system/log.ts";

/** A device whose disk is short, with one pod that names the image `app:1`. */
function collect(replies) {
  const tags = ["example.com/team/app:1", "example.com/old:1", "example.com/myapp:1"];
  const images = tags.map((tag) => ({ id: `id of ${tag}`, repoTags: [tag], repoDigests: [], sizeBytes: 1 }));
  const removed = [];
  const usual = {
    ImageFsInfo: () => ({ filesystems: [] }),
    ListImages: () => ({ images }),
    ListContainers: () => ({ containers: [] }),
    ImageStatus: () => ({ image: images[0] }),
  };
  const call = async (method, request) => {
    const reply = { ...usual, ...replies }[method]?.(request);
    if (method === "RemoveImage") removed.push(request.image.image);
    return reply;
  };
  const parts = {
    settings: {},
    clock: { monotonicMs: () => 0 },
    machine: { usage: async () => ({}) },
    log: silentLog(),
    resources: { measure: async () => ({}), scarce: ["ephemeral-storage"] },
    runtime: { call },
    runtimeMonitor: {},
  };
  const wants = { named: () => ["app:1"], awaited: () => [], isOnline: () => true };
  return { removed, done: new ImageGarbageCollector(parts, wants).collect(new AbortController().signal) };
}

test("a short name that CRI-O cannot resolve spares the images it may mean, and no others", async () => {
  const { removed, done } = collect({
    ImageStatus: () => {
      throw new Error("short name mode is enforcing, but image name app:1 returns ambiguous list");
    },
  });
  await done;
  expect(removed).toEqual(["id of example.com/old:1", "id of example.com/myapp:1"]);
});

test("an image that cannot be removed fails the collection, after the others have gone", async () => {
  const { removed, done } = collect({
    RemoveImage: ({ image }) => {
      if (image.image.includes("old")) throw new Error("it is in use");
    },
  });
  await expect(done).rejects.toThrow("example.com/old:1: it is in use");
  expect(removed).toEqual(["id of example.com/myapp:1"]);
});
