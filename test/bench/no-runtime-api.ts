/** What the node API costs a node with no runtime: unset, set, and after its routes have been called. */
import { Device, type Rig } from "./device.ts";
import type { Report } from "./report.ts";
import { usageOf } from "./usage.ts";

/** The agent collects its garbage once a minute. */
const SETTLE_MS = 65_000;

export async function measureNoRuntimeApi(rig: Rig, report: Report): Promise<void> {
  await using unset = await Device.ready(rig, "limpet");
  await using idle = await Device.ready(rig, "limpet", { flags: ["--enable-server"] });
  await using called = await Device.ready(rig, "limpet", { flags: ["--enable-server"] });
  for (const route of ["status", "events", "metrics"])
    await rig.cluster.kubectl(["get", "--raw", `/api/v1/nodes/${called.name}/proxy/${route}`]);
  await Bun.sleep(SETTLE_MS);
  report.note("Private memory, no runtime and no node API", usageOf(unset.process.pid).anonMib, "MiB");
  report.note("The same with --enable-server", usageOf(idle.process.pid).anonMib, "MiB");
  report.note("The same after calls to its routes", usageOf(called.process.pid).anonMib, "MiB");
}
