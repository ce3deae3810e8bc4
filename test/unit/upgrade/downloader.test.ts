import { expect, test } from "bun:test";
import { randomBytes } from "node:crypto";
import { join } from "node:path";
import { TrustedTime } from "../../../src/pki/trusted-time.ts";
import { realSystem } from "../../../src/system/system.ts";
import { realNetwork } from "../../../src/transport/real-network.ts";
import { Downloader } from "../../../src/upgrade/downloader.ts";
import { ReleaseServer } from "../../../src/upgrade/release-server.ts";
import { tempDir } from "../../support/cleanup.ts";
import { WebServer } from "../../support/releases.ts";
import { until } from "../../support/wait.ts";
import { skippingClock } from "../server/rig.ts";

test("a download that crawls for an hour is waited for, and one that falls silent is resumed", async () => {
  const [bytes, step, steps] = [randomBytes(400_000), 2000, 180];
  using web = await WebServer.start({ file: bytes });
  const reply = Promise.withResolvers();
  web.intercept = (_, response) => {
    web.intercept = () => false;
    reply.resolve(response.writeHead(200, { "content-length": bytes.length }));
    return true;
  };
  const clock = skippingClock();
  const [network, time] = [realNetwork(clock, undefined), new TrustedTime(clock)];
  const server = new ReleaseServer({ folder: new URL(web.url), network, clock, time, env: {} });
  const download = { file: "file", size: bytes.length, sha256: Bun.CryptoHasher.hash("sha256", bytes, "hex") };
  let held = 0;
  const downloader = new Downloader(server, { ...realSystem(), clock }, new AbortController().signal);
  const done = downloader.large(download, join(tempDir(), "part"), (count) => (held = count));

  const response = await reply.promise;
  for (let at = 0; at < steps * step; at += step) {
    response.write(bytes.subarray(at, at + step));
    await until("the bytes", () => held >= at + step, { intervalMs: 1 });
    clock.skip(20_000);
  }
  expect(web.requests).toHaveLength(1);
  for (const _ of [1, 2, 3]) clock.skip(30_000);
  await done;
  server.close();
  expect(web.requests.map(({ headers }) => headers.range)).toEqual([undefined, `bytes=${steps * step}-`]);
});
