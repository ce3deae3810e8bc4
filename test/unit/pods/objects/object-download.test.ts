import { expect, test } from "bun:test";
import { randomBytes } from "node:crypto";
import { gzipSync } from "node:zlib";
import { Api } from "../../../../src/kube/api.ts";
import { ObjectDownloader } from "../../../../src/pods/objects/object-download.ts";
import { sleep } from "../../../../src/system/async.ts";
import { encodingFor } from "../../../sim/world/encodings.ts";
import { DeviceClock, HOUR, MINUTE, Time } from "../../../sim/world/time.ts";

// Simulated time would not wait for it to load.
await import("node:zlib");

const ID = { kind: "ConfigMap", name: "large", collection: "/configmaps" };
/** 128 kbit/s, less the headers. */
const BYTES_PER_MS = 14.7;

/** A server that gzips its lists and cuts them after a minute. `cached` is what its watch begins with. */
function serving(content, cached = []) {
  const time = new Time();
  const clock = new DeviceClock(time, 0);
  const at = (resourceVersion, data) => ({ metadata: { name: ID.name, resourceVersion }, ...data });
  const object = at("7", content);
  const sent = { list: 0, watch: 0 };
  async function send(request, signal) {
    const encoding = encodingFor(request, ID.collection);
    const list = encoding.reply(
      request.path.includes("/large") ? object : { metadata: { resourceVersion: "9" }, items: [object] },
    );
    const how = request.path.includes("watch=1") ? "watch" : Buffer.isBuffer(list) ? "list" : "table";
    const events = () => [...cached.map((data) => at("5", data)), object].map((each) => encoding.event("ADDED", each));
    const bytes =
      how === "watch" ? Buffer.concat(events()) : how === "list" ? gzipSync(list) : Buffer.from(JSON.stringify(list));
    async function* body() {
      for (let from = 0; from < bytes.length; from += 4096) {
        if (how === "list" && from / BYTES_PER_MS > MINUTE) throw new Error("cut");
        const chunk = bytes.subarray(from, from + 4096);
        await sleep(clock, chunk.length / BYTES_PER_MS, signal);
        if (how !== "table") sent[how] += chunk.length;
        yield chunk;
      }
    }
    return { status: 200, header: () => (how === "list" ? "gzip" : undefined), body: body() };
  }
  const downloader = new ObjectDownloader(new Api({ send }, clock), clock);
  async function download() {
    let isDone = false;
    const result = downloader.download(ID, undefined, new AbortController().signal).finally(() => (isDone = true));
    await time.run(HOUR, () => isDone);
    return (await result).content;
  }
  return { sent, download };
}

const text = (size) => ({ data: { file: randomBytes(0.75 * size).toString("base64") } });
const binary = (size) => ({ binaryData: { file: randomBytes(size).toString("base64") } });

test.each([
  ["text", 900_000, "list", text],
  ["binary", 600_000, "list", binary],
  ["binary", 750_000, "watch", binary],
  ["binary", 900_000, "watch", binary],
])("at 128 kbit/s, %s of %d bytes comes once, by %s", async (_, size, how, make) => {
  const { sent, download } = serving(make(size));
  expect((await download()).version).toBe("7");
  expect(sent.watch > 0).toBe(how === "watch");
  expect(sent.list + sent.watch).toBeLessThan(how === "watch" ? size + 50_000 : 1.01 * size);
});

test("an object that was too slow for a list comes by watch from the start the next time", async () => {
  const { sent, download } = serving(binary(900_000));
  await download();
  const listed = sent.list;
  await download();
  expect(sent.list).toBe(listed);
});

test("a watch that begins with an older version from the server's cache still gives the latest", async () => {
  const content = binary(900_000);
  const { download } = serving(content, [{ data: { file: "old" } }]);
  expect(await download()).toEqual({ text: {}, binary: content.binaryData, version: "7" });
});
