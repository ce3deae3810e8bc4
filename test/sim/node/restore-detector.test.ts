import { describe, expect, test } from "bun:test";
import { leasePath } from "../../support/api.ts";
import { PodWorld } from "../pods/pod-world.ts";
import { CONFIG_MAPS } from "../transfers.ts";
import { MINUTE, SECOND } from "../world/time.ts";
import { NAME } from "../world/world.ts";

describe("after a restore of etcd", () => {
  async function restored(before, whileOff = () => {}, options = {}) {
    const pods = await PodWorld.ready(options);
    const { server } = pods.world;
    await pods.run("kept");
    await pods.world.untilRenewal();
    const restore = server.objects.snapshot();
    await before(pods);
    const start = server.stop();
    restore();
    whileOff(pods);
    await pods.world.run(30 * SECOND);
    start();
    return pods;
  }
  const churn = ({ world }, count) => {
    for (let at = 0; at < count; at++) world.server.objects.put(`${CONFIG_MAPS}/churn`, { metadata: {}, data: { at } });
  };

  test.each([[[]], [["--metered"]]])(
    "a pod that it undid is stopped, a new one runs, and the rest is left alone, with %j",
    async (flags) => {
      const history = async (pods) => {
        churn(pods, 5000);
        await pods.run("undone");
        await pods.world.run(5 * MINUTE);
      };
      const pods = await restored(history, undefined, { flags });
      pods.create("new");
      await pods.world.until("settled", () => pods.isReady("new") && pods.isSettled, MINUTE);
      expect(pods.starts.get("kept")).toHaveLength(1);
    },
  );

  test("that is noticed though the copy is only seconds old", async () => {
    const pods = await restored(async (pods) => {
      const { resourceVersion } = pods.world.lease.metadata;
      churn(pods, 5000);
      await pods.run("undone");
      expect(pods.world.server.objects.get(leasePath(NAME)).metadata.resourceVersion).toBe(resourceVersion);
    });
    pods.create("new");
    await pods.world.until("settled", () => pods.isReady("new") && pods.isSettled, MINUTE);
  });

  test("a break with no restore costs no list", async () => {
    const pods = await PodWorld.ready();
    await pods.run("kept");
    const { requests } = pods.world.observe();
    pods.world.wire.resetFlows();
    await pods.world.run(5 * MINUTE);
    expect(requests.filter(({ path, kind }) => kind === "call" && /\/(pods|nodes)\?/.test(path))).toEqual([]);
  });
});
