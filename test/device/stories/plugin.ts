/** The manual's credential plugin, word for word, under the unprivileged service. */
import { expect } from "bun:test";
import { join } from "node:path";
import { parse } from "yaml";
import { REPOSITORY } from "../../../build/compile.ts";
import type { Story } from "../story.ts";

const TOKEN_FILE = "/run/device/token";

export async function plugin(story: Story): Promise<void> {
  const device = await story.device();
  const { guest, cluster } = device;
  const page = await Bun.file(join(REPOSITORY, "docs/identity.md")).text();
  const [, script, users] = /```sh\n(#!\/bin\/sh\n.*?)```\s+```yaml\n(.*?)```/s.exec(page);
  const { name, tokens } = cluster.takeTokenNode();
  const write = (path: string, text: string): string => `echo ${btoa(text)} | base64 -d >${path}`;
  await guest.sh(`mkdir -p /var/lib/limpet /run/device; echo ${name} >/proc/sys/kernel/hostname
    ${write("/var/lib/limpet/kubeconfig", cluster.kubeconfig(parse(users).users[0].user))}
    ${write("/var/lib/limpet/device-login", script)}; chmod +x /var/lib/limpet/device-login
    ${write(TOKEN_FILE, tokens[0])}; chmod 600 ${TOKEN_FILE}`);

  await story.step("while only root can read the token, --once fails as the service does", async () => {
    await guest.sh("/media/limpet install");
    const once = await guest.run("limpet --once");
    expect(once).toMatchObject({
      exitCode: 1,
      stdout: expect.stringMatching(/exec-plugin-failed.*token: Permission denied/),
    });
  });

  await story.step("once any user can, the plugin beside the kubeconfig makes the node Ready", async () => {
    await guest.sh(`chmod 644 ${TOKEN_FILE}; limpet wait --ready --timeout 3m`);
    expect(await device.status()).toMatchObject({ credential: { source: "exec" }, problems: [] });
    expect(await guest.sh("limpet --once")).toContain("All checks passed");
  });

  await story.step("with another host name it is the same Node", async () => {
    await guest.sh(
      "echo from-dhcp >/proc/sys/kernel/hostname; systemctl restart limpet; limpet wait --ready --timeout 3m",
    );
    expect((await device.status()).node.name).toBe(name);
  });
}
