/** What `limpet upgrade` costs on the wire and in memory, across one added line and a new version number. */
import { appendFile, cp, symlink } from "node:fs/promises";
import { join } from "node:path";
import { REPOSITORY } from "../../build/compile.ts";
import { PLATFORMS } from "../../build/platforms.ts";
import { version } from "../../package.json";
import { binary } from "../support/agent.ts";
import { tempDir } from "../support/cleanup.ts";
import { Host } from "../support/host.ts";
import { Authority } from "../support/pki.ts";
import { must, plainEnv } from "../support/process.ts";
import {
  amended,
  makeRelease,
  NEXT_VERSION,
  OWN_PLATFORM,
  RELEASE_PUBLIC_KEY,
  WebServer,
} from "../support/releases.ts";
import { mobileLink, slowDown } from "../support/slow-wire.ts";
import type { Rig } from "./device.ts";
import { capped, leastMib } from "./memory-cap.ts";
import type { Report } from "./report.ts";

const RANGE_MIB = [8, 72];
const CAPPED_MS = 25_000;

async function changedBinary(): Promise<string> {
  const copy = tempDir("changed");
  for (const name of ["src", "build", "package.json", "bun.lock", "tsconfig.json"]) {
    await cp(join(REPOSITORY, name), join(copy, name), { recursive: true });
  }
  await symlink(join(REPOSITORY, "node_modules"), join(copy, "node_modules"));
  await appendFile(
    join(copy, "src/system/backoff.ts"),
    "if (process.env.ADDED_LINE) console.log(process.env.ADDED_LINE);\n",
  );
  await must([process.execPath, "build/compile.ts", `--version=${NEXT_VERSION}`], { cwd: copy, timeoutMs: 600_000 });
  return join(copy, "dist/limpet");
}

export async function measureUpgrade({ network }: Rig, report: Report): Promise<void> {
  const binaries = { [OWN_PLATFORM]: { path: await changedBinary(), previous: [await binary()] } };
  const files = await makeRelease([], { binaries, level: 19 });
  const dir = tempDir("upgrade");
  const ca = await Authority.create("web");
  await Bun.write(join(dir, "ca.crt"), ca.cert);
  await Bun.write(join(dir, "key.pub"), RELEASE_PUBLIC_KEY);
  using server = await WebServer.start(files, await ca.issue("CN=web", { hosts: [network.address], keyType: "rsa" }));
  await network.publish(server.port);
  await using host = await Host.start({ network, runtime: false });

  const from = `https://${network.address}:${server.port}/limpet/`;
  const args = ["upgrade", `--from=${from}`, `--key=${dir}/key.pub`, `--download-only=${dir}/limpet`];
  const env = plainEnv({ NODE_EXTRA_CA_CERTS: join(dir, "ca.crt") });
  await cp(await binary(), join(dir, "cold"));

  async function worksIn(capMib: number): Promise<boolean> {
    await using fresh = await Host.start({ network, runtime: false });
    const command = await capped(join(dir, "cold"), capMib);
    return (await fresh.run([...command, ...args], { env, timeoutMs: CAPPED_MS })).exitCode === 0;
  }

  async function run(): Promise<{ bytes: number; rssMib: number; anonMib: number; seconds: number }> {
    const total = async (): Promise<number> => Object.values(await host.wire.bytes()).reduce((a, b) => a + b);
    const [before, startedMs] = [await total(), performance.now()];
    const child = await host.spawn([await binary(), ...args], { env });
    let [rssMib, anonMib] = [0, 0];
    while (child.running) {
      const status = await Bun.file(`/proc/${child.pid}/status`)
        .text()
        .catch(() => "");
      const mib = (field: string): number => Number(new RegExp(`${field}:\\s*(\\d+)`).exec(status)?.[1] ?? 0) / 1024;
      [rssMib, anonMib] = [Math.max(rssMib, mib("VmHWM")), Math.max(anonMib, mib("RssAnon"))];
      await Bun.sleep(2);
    }
    if ((await child.exited) !== 0) throw new Error(child.output);
    return { bytes: (await total()) - before, rssMib, anonMib, seconds: (performance.now() - startedMs) / 1000 };
  }

  const delta = await run();
  report.atMost("An upgrade across a small change, on the wire", delta.bytes / 1e6, "MB", 1.5);
  report.atMost("The least memory to apply the delta", await leastMib(RANGE_MIB, worksIn), "MiB", 48);
  report.note("Peak RSS while the delta is applied", delta.rssMib, "MiB");
  report.note("Peak RssAnon while the delta is applied", delta.anonMib, "MiB");
  {
    await using _slow = await slowDown(network, host.wire, mobileLink(128));
    const slow = await run();
    report.note("The same at 128 kbit/s", slow.seconds, "s");
    report.atMost("The same at 128 kbit/s, on the wire", slow.bytes / 1e6, "MB", 1.5);
  }

  server.files = amended(files, ({ platforms }) => platforms[OWN_PLATFORM].downloads.pop());
  const whole = await run();
  report.note("An upgrade with no delta, on the wire", whole.bytes / 1e6, "MB");
  report.atMost("The least memory to apply the whole file", await leastMib(RANGE_MIB, worksIn), "MiB", 48);
  report.note("Peak RSS while the whole file is applied", whole.rssMib, "MiB");
  report.note("Peak RssAnon while the whole file is applied", whole.anonMib, "MiB");

  // As long as the manifest of a full release, with deltas from three earlier ones.
  server.files = amended(files, (manifest) => {
    const { downloads, ...build } = manifest.platforms[OWN_PLATFORM];
    const full = { ...build, downloads: [...downloads, downloads[1], downloads[1]] };
    Object.assign(manifest, {
      version,
      platforms: Object.fromEntries(Object.keys(PLATFORMS).map((name) => [name, full])),
    });
  });
  report.atMost("A daily check that finds nothing, over HTTPS", (await run()).bytes / 1000, "kB", 15);
}
