import { expect, test } from "bun:test";
import { spareKubeconfig, storeKubeconfig } from "../../../src/agent/last-good-kubeconfig.ts";
import { parseKubeconfig } from "../../../src/config/kubeconfig.ts";
import { realSystem } from "../../../src/system/system.ts";
import { tempDir } from "../../support/cleanup.ts";

const { disk } = realSystem();
const KUBECONFIG = `current-context: c
contexts: [{name: c, context: {cluster: k, user: u}}]
clusters: [{name: k, cluster: {server: "https://127.0.0.1:1", certificate-authority: pki/ca.crt}}]
users:
- name: u
  user:
    client-certificate: ../node.pem
    client-key: /keys/node.pem
    exec: {apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, command: ./plugin, args: [./kept]}
`;

/** As kubeadm leaves it: the kubeconfig lies apart from the state, and the bootstrap kubeconfig is named but gone. */
async function readyKubelet() {
  const dir = tempDir();
  const settings = {
    kubeconfig: `${dir}/etc/kubelet.conf`,
    bootstrapKubeconfig: `${dir}/etc/bootstrap-kubelet.conf`,
    rootDir: `${dir}/var/limpet`,
    kubeletDir: `${dir}/var/kubelet`,
  };
  await Bun.write(settings.kubeconfig, KUBECONFIG);
  await storeKubeconfig(disk, settings);
  return { dir, settings };
}

test("a kubeconfig that has not changed needs no spare", async () => {
  expect(await spareKubeconfig(disk, (await readyKubelet()).settings)).toBeUndefined();
});

test("the spare of a kubeconfig in another folder names the same files", async () => {
  const { dir, settings } = await readyKubelet();
  await Bun.write(settings.kubeconfig, "");
  const { path, isNeeded } = await spareKubeconfig(disk, settings);
  expect([path, isNeeded]).toEqual([`${settings.kubeletDir}/last-good-kubeconfig`, true]);
  expect(parseKubeconfig(path, await disk.read(path, 1 << 20))).toMatchObject({
    cluster: { ca: { path: `${dir}/etc/pki/ca.crt` } },
    user: {
      pair: { certificate: { path: `${dir}/node.pem` }, key: { path: "/keys/node.pem" } },
      exec: { command: `${dir}/etc/plugin`, args: ["./kept"] },
    },
  });
});

test("an agent that can bootstrap gets no spare", async () => {
  const { settings } = await readyKubelet();
  await Bun.write(settings.bootstrapKubeconfig, KUBECONFIG);
  await Bun.write(settings.kubeconfig, "");
  expect(await spareKubeconfig(disk, settings)).toBeUndefined();
});
