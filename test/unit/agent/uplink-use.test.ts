import { expect, test } from "bun:test";
import { UplinkUse } from "../../../src/agent/uplink-use.ts";

const line = (name, received, sent) => `${name.padStart(6)}: ${received} 9 0 0 0 0 0 0 ${sent} 9 0 0 0 0 0 0\n`;

test("the uplink is the interface with the default route, and is counted across a modem's new dial", async () => {
  const files = { "/proc/net/route": "ppp0\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\t0\t0\t0\n" };
  const uplink = new UplinkUse({ read: async (path) => Buffer.from(files[path]) });
  for (const [at, [received, sent]] of [
    [1000, 500],
    [1600, 900],
    [900, 500],
    [700, 500],
    [700, 300],
    [1300, 700],
  ].entries()) {
    files["/proc/net/dev"] = line("lo", 9e9, 9e9) + line("eth0", at * 1e6, 0) + line("ppp0", received, sent);
    await uplink.sample(at * 60_000);
  }
  expect(uplink.projection()).toEqual({ interface: "ppp0", projectedPerMonth: 1000 * 30 * 1440 });
});
