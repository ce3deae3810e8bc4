import { expect, test } from "bun:test";
import { ImageGarbageCollector } from "../../../../src/pods/images/garbage-collector.ts";
import { silentLog } from "../../../../src/system/log.ts";

const PULLED = ["example.com/team/app:1", "example.com/old:1", "example.com/myapp:1"];
const LOADED = "example.com/loaded:1";
const diskOf = (total, available) => ({ bytes: { total, available }, inodes: { total: 0, available: 0 } });

/** A device whose one disk is short, with one pod that names the image `app:1`. */
function device({
  replies = {},
  wants = {},
  settings = {},
  tags = PULLED,
  imageDisk,
  scarce = ["ephemeral-storage"],
} = {}) {
  const images = tags.map((tag) => ({
    id: tag,
    repoTags: [tag],
    repoDigests: tag === LOADED ? [] : [tag.replace(":1", "@sha256:0")],
    sizeBytes: tag === LOADED ? 2 : 1,
  }));
  const removed = [];
  const usual = {
    ImageFsInfo: () => ({ filesystems: [] }),
    ListImages: () => ({ images }),
    ListContainers: () => ({ containers: [] }),
    ImageStatus: ({ image }) => ({ image: images.find(({ id }) => `/${id}`.endsWith(`/${image.image}`)) }),
  };
  const call = async (method, request) => {
    const reply = { ...usual, ...replies }[method]?.(request);
    if (method === "RemoveImage") removed.push(request.image.image);
    return reply;
  };
  const clock = { nowMs: 0, monotonicMs: () => clock.nowMs };
  const evictionHard = { "imagefs.available": { kind: "share", share: 0.15 } };
  const parts = {
    settings: { imageGCHighThresholdPercent: 100, evictionHard, ...settings },
    clock,
    machine: { usage: async () => ({ disk: imageDisk ?? diskOf(1000, 50) }) },
    log: silentLog(),
    resources: { measure: async () => ({ disk: diskOf(1000, 50) }), scarce },
    runtime: { call },
    runtimeMonitor: {},
  };
  const collector = new ImageGarbageCollector(parts, {
    named: () => ["app:1"],
    awaited: () => [],
    wasPulled: ({ id }) => id !== LOADED,
    isSuperseded: () => false,
    isOnline: () => true,
    ...wants,
  });
  const collect = async () => {
    await collector.collect(new AbortController().signal);
    return removed;
  };
  return { removed, clock, collect };
}

test("a short name that CRI-O cannot resolve spares the images it may mean, and no others", async () => {
  const ImageStatus = () => {
    throw new Error("short name mode is enforcing, but image name app:1 returns ambiguous list");
  };
  expect(await device({ replies: { ImageStatus } }).collect()).toEqual(PULLED.slice(1));
});

test("an image that cannot be removed fails the collection, after the others have gone", async () => {
  const RemoveImage = ({ image }) => {
    if (image.image.includes("old")) throw new Error("it is in use");
  };
  const { removed, collect } = device({ replies: { RemoveImage } });
  await expect(collect()).rejects.toThrow("example.com/old:1: it is in use");
  expect(removed).toEqual(["example.com/myapp:1"]);
});

test.each([
  ["last, once another version has taken its place", [], true, [PULLED[1], LOADED]],
  ["not while it is awaited", [LOADED, PULLED[1]], true, [PULLED[1]]],
  ["not while the device is offline", [], false, [PULLED[1]]],
  ["not offline, and nor does an awaited one that was pulled", [PULLED[1]], false, []],
])("an image from a file goes %s", async (_, awaited, isOnline, removed) => {
  const wants = { awaited: () => awaited, isOnline: () => isOnline, isSuperseded: () => true };
  expect(await device({ wants, tags: [LOADED, PULLED[1]] }).collect()).toEqual(removed);
});

test("an image from a file that no other version has replaced goes only by imageMaximumGCAge", async () => {
  const { clock, collect } = device({ tags: [LOADED], settings: { imageMaximumGCAge: 1000 } });
  expect(await collect()).toEqual([]);
  clock.nowMs = 1000;
  expect(await collect()).toEqual([LOADED]);
});

test("images on a disk of their own go only when that disk is short", async () => {
  expect(await device({ imageDisk: diskOf(1000, 900) }).collect()).toEqual([]);
  expect(await device({ imageDisk: diskOf(5000, 100) }).collect()).toEqual(PULLED.slice(1));
});

test("an image that has been unused for imageMaximumGCAge goes, however empty the disk", async () => {
  const { clock, collect } = device({ scarce: [], settings: { imageMaximumGCAge: 1000 } });
  expect(await collect()).toEqual([]);
  clock.nowMs = 1000;
  expect(await collect()).toEqual(PULLED.slice(1));
});
