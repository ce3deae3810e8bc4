/** Tokens and ConfigMaps are kept fresh. */
import { expect, test } from "bun:test";
import type { Json } from "../../../support/api.ts";
import { HOUR, MINUTE } from "../../world/time.ts";
import { PodWorld } from "../pod-world.ts";

const CONFIG_MAPS = "/api/v1/namespaces/default/configmaps";
function mounting(volume: Json): Json {
  return {
    volumes: [{ name: "v", ...volume }],
    containers: [{ name: "main", image: "app:1", volumeMounts: [{ name: "v", mountPath: "/v" }] }],
  };
}
const WITH_TOKEN = mounting({
  projected: { sources: [{ serviceAccountToken: { path: "token", expirationSeconds: 3600 } }] },
});

test("a token is replaced at four fifths of its life", async () => {
  const podWorld = await PodWorld.ready();
  await podWorld.run("app", WITH_TOKEN);
  const token = (): unknown => [...podWorld.host.volumes.values()][0].token;
  expect(token()).toBe("token-1");
  expect(await podWorld.world.until("replaced", () => token() === "token-2", HOUR)).toBeWithin(
    47 * MINUTE,
    48 * MINUTE,
  );
});

test("more ConfigMaps than there are watches to spare are all kept fresh", async () => {
  const podWorld = await PodWorld.ready();
  const { world } = podWorld;
  const names = Array.from({ length: 70 }, (_, at) => `c${at}`);
  const put = (value: string): unknown =>
    names.map((name) =>
      world.server.objects.put(`${CONFIG_MAPS}/${name}`, { metadata: { name }, data: { [name]: value } }),
    );
  put("old");
  await podWorld.run("app", mounting({ projected: { sources: names.map((name) => ({ configMap: { name } })) } }));
  await world.run(MINUTE);
  put("new");
  await world.until(
    "fresh",
    () => Object.values([...podWorld.host.volumes.values()][0]).every((value) => value === "new"),
    6 * MINUTE,
  );
});
