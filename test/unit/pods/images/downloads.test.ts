/** Pulls that take hours, in simulated time. test/e2e/pods/images/ has the real containerd. */
import { expect, test } from "bun:test";
import { Downloads } from "../../../../src/pods/images/downloads.ts";
import { PullLeases } from "../../../../src/pods/images/leases.ts";
import { PullBoard } from "../../../../src/pods/images/pull-board.ts";
import { PullQueue } from "../../../../src/pods/images/pull-queue.ts";
import { PullRoom } from "../../../../src/pods/images/pull-room.ts";
import { parseImageName } from "../../../../src/pods/spec/image-name.ts";
import { sleep } from "../../../../src/system/async.ts";
import { silentLog } from "../../../../src/system/log.ts";
import { DeviceClock, HOUR, MINUTE, SECOND, Time } from "../../../sim/world/time.ts";

const SIZE = 20 << 20;

/** A containerd that pulls one layer at `link.bytesPerSecond`, shows it by whole MiB, and then unpacks it. */
function pulling(
  bytesPerSecond,
  { metered = false, unpackMs = 0, flushMs = 0, diskBytes = 1e12, isDamaged = false } = {},
) {
  const time = new Time();
  const clock = new DeviceClock(time, 0);
  const link = { bytesPerSecond };
  const disk = { bytes: diskBytes };
  const seen = { triesAtMs: [], texts: [], problem: undefined, isDone: false };
  let [bytes, receivedBytes, isConnected] = [0, 0, false];
  const leases = new Set();
  const calls = {
    createLease: ({ id }) => leases.add(id),
    deleteLease: ({ id }) => leases.delete(id),
    deleteResource() {},
    addResource() {},
    abortIngest() {
      bytes = 0;
    },
    listLeases: () => ({ leases: [...leases].map((id) => ({ id })) }),
    listResources: () => ({
      resources: [
        { id: "manifest", type: "content" },
        ...(isConnected ? [{ id: "extract", type: "snapshots/overlayfs" }] : []),
      ],
    }),
    blobInfo: ({ digest }) => (digest === "manifest" ? { info: { size: 99 } } : undefined),
    readBlob: () => ({ data: Buffer.from(JSON.stringify({ layers: [{ digest: "layer", size: SIZE }] })) }),
    listIngests: () => ({
      ingests: isConnected && bytes < SIZE ? [{ ref: "layer", offset: (bytes >> 20) << 20 }] : [],
    }),
  };
  const containerd = {
    call: async (name, request) => calls[name](request),
    lockLayer: async () => {},
    connections: async () => (isConnected ? [{ inode: seen.triesAtMs.length, receivedBytes, unreadBytes: 0 }] : []),
    async pull(_request, _lease, signal) {
      seen.triesAtMs.push(time.elapsedMs);
      [receivedBytes, isConnected] = [0, true];
      for (; bytes < SIZE; bytes += link.bytesPerSecond) {
        await sleep(clock, SECOND, signal);
        receivedBytes += link.bytesPerSecond;
      }
      if (isDamaged) throw new Error('failed commit on ref "layer": unexpected commit digest');
      await sleep(clock, unpackMs, signal);
      seen.isDone = true;
      return "id";
    },
  };
  const problems = { report: (_, problem) => Object.assign(seen, { problem }) };
  const board = new PullBoard({ metered, clock, problems });
  board.changed.subscribe((image) => seen.texts.push(board.describe(image)));
  const pullLeases = new PullLeases(containerd, { facts: { name: "containerd" } });
  const downloads = new Downloads({
    clock,
    log: silentLog(),
    runtime: { call: async () => ({ images: [], image: seen.isDone ? { id: "id" } : undefined }) },
    queue: new PullQueue({}, { clock, disk: { read: async () => "" } }),
    leases: pullLeases,
    board,
    records: { intend: async () => async () => {}, notePulled() {} },
    room: new PullRoom(clock, {
      freeBytes: async () => disk.bytes - bytes,
      thresholdBytes: async () => SIZE,
      makeRoom: async () => {},
    }),
    snapshots: { untilChecked() {}, tryUnpack: () => true, tryFlush: (signal) => sleep(clock, flushMs, signal) },
  });
  const stop = new AbortController();
  const download = { name: parseImageName("app:1"), logins: async () => [{}], accepts: () => true, urgency: "needed" };
  const pull = () =>
    downloads.pull(download, stop.signal).then(
      (image) => Object.assign(seen, { image }),
      () => {},
    );
  pull();
  return { time, pull, link, disk, seen, stop, leases, pullLeases };
}

test("a pull at 16 kbit/s is never cancelled, and nor is its long unpacking", async () => {
  const { time, seen } = pulling(2000, { unpackMs: 10 * MINUTE });
  await time.run(4 * HOUR, () => seen.isDone);
  expect([seen.isDone, seen.triesAtMs.length]).toEqual([true, 1]);
});

test("a stalled pull is tried again every 90 s at most, and is a problem until it moves", async () => {
  const { time, link, seen } = pulling(32_000);
  await time.run(2 * MINUTE);
  link.bytesPerSecond = 0;
  await time.run(90 * SECOND);
  expect([seen.triesAtMs.length, seen.problem]).toEqual([2, undefined]);
  await time.run(30 * MINUTE);
  expect(seen.triesAtMs.length).toBeGreaterThan(21);
  expect(seen.problem).toMatchObject({ code: "image-pull-failing" });
  expect(seen.texts.filter((text) => text.includes("stalled"))).toHaveLength(1);
  link.bytesPerSecond = 32_000;
  await time.run(90 * SECOND);
  expect(seen.problem).toBeUndefined();
});

test.each([
  [false, 9, 11],
  [true, 3, 5],
])("with metered %p, a ten-minute pull changes its message %d to %d times", async (metered, least, most) => {
  const { time, seen } = pulling(35_000, { metered });
  await time.run(HOUR, () => seen.isDone);
  expect(seen.texts.length).toBeWithin(least, most + 1);
});

test("a partial pull is kept while it is wanted, and given up at the second sweep that finds it unwanted", async () => {
  const { time, stop, leases, pullLeases } = pulling(32_000);
  await time.run(MINUTE);
  stop.abort();
  leases.add("another-program's");
  const counts = [];
  for (const wanted of [["docker.io/library/app:1"], ["app:1"], [], []]) {
    await pullLeases.sweep(() => wanted, false, new AbortController().signal);
    counts.push(leases.size);
  }
  expect(counts).toEqual([2, 2, 2, 1]);
});

test("a pull does not end until its image is flushed to the disk", async () => {
  const { time, seen } = pulling(SIZE, { flushMs: MINUTE });
  await time.run(30 * SECOND);
  expect([seen.isDone, seen.image]).toEqual([true, undefined]);
  await time.run(MINUTE);
  expect(seen.image).toEqual({ id: "id" });
});

test("a pull that cannot fit stops at once, asks the registry about hourly, and goes on once there is room", async () => {
  const { time, disk, seen, leases } = pulling(32_000, { diskBytes: 2.5 * SIZE });
  await time.run(50 * HOUR);
  const tries = seen.triesAtMs.length;
  expect(tries).toBeWithin(50, 75);
  expect([leases.size, seen.isDone]).toEqual([1, false]);
  expect(seen.problem).toMatchObject({ code: "image-pull-failing", message: expect.stringContaining("no room") });
  expect(seen.texts).toHaveLength(1);
  disk.bytes = 3.1 * SIZE;
  await time.run(MINUTE);
  expect(seen.problem).toBeUndefined();
  await time.run(HOUR, () => seen.isDone);
  expect([seen.triesAtMs.length, seen.isDone]).toEqual([tries + 1, true]);
});

test("a layer that keeps arriving damaged is fetched ever more rarely, however often the pod asks", async () => {
  const { time, pull, seen } = pulling(SIZE, { isDamaged: true });
  while (time.elapsedMs < 72 * HOUR) {
    await time.run(5 * MINUTE);
    pull();
  }
  expect(seen.triesAtMs.length).toBeWithin(10, 14);
});
