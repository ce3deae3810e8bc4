import { expect, test } from "bun:test";
import { readdir } from "node:fs/promises";
import { Agent, binary } from "../../support/agent.ts";
import { tempDir } from "../../support/cleanup.ts";
import { sharedCluster } from "../../support/cluster.ts";
import { plainEnv, run } from "../../support/process.ts";
import { lacksRoot } from "../../support/tools.ts";

test.skipIf(lacksRoot("a private mount namespace"))(
  "the harness leaves the limpet of the machine that it runs on alone",
  async () => {
    const cluster = await sharedCluster();
    const machine = tempDir("machine");
    await Bun.write(
      `${machine}/etc/limpet/config.yaml`,
      "kubeconfig: /var/lib/limpet/own.conf\ncertDir: /var/lib/limpet/pki\n",
    );
    await Bun.$`mkdir ${machine}/work ${machine}/lib ${machine}/run`;
    const mounts = `mount -t overlay -o lowerdir=/etc,upperdir=${machine}/etc,workdir=${machine}/work overlay /etc
    mount --bind ${machine}/lib /var/lib; mount --bind ${machine}/run /run; exec "$@"`;
    const command = ["unshare", "--mount", "--propagation=private", "sh", "-ec", mounts, "-", await binary()];
    const check = [...command, "--once", `--root-dir=${tempDir()}`];
    expect((await run(check, { env: plainEnv({ LIMPET_PREFIX: undefined }) })).stdout).toContain(
      "/var/lib/limpet/own.conf",
    );

    await using agent = await Agent.prepare(cluster, { kubeconfig: false, command });
    expect((await agent.run(cluster.joinArgs())).exitCode).toBe(0);
    await (await agent.start()).untilReady();
    expect([await readdir(`${machine}/lib`), await readdir(`${machine}/run/limpet`).catch(() => [])]).toEqual([[], []]);
  },
);
