import { afterEach, beforeEach, expect, test } from "bun:test";
import { readdir, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { tempDir } from "../../support/cleanup.ts";
import { runcFolder } from "../../support/containerd-versions.ts";
import { must } from "../../support/process.ts";
import { GO_ARCH, KUBERNETES_VERSION, program } from "../../support/tools.ts";

const script = (says) => `#!/bin/sh\necho ${says}\n`;
const sha256 = (data) => Bun.CryptoHasher.hash("sha256", data, "hex");
const KUBECTL = `/k8s/v${KUBERNETES_VERSION}/bin/linux/${GO_ARCH}/kubectl`;

let files, requests, server, sources, progress;

beforeEach(() => {
  files = { [KUBECTL]: script("downloaded"), [`${KUBECTL}.sha256`]: sha256(script("downloaded")) };
  requests = [];
  progress = [];
  server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    fetch(request) {
      const path = new URL(request.url).pathname;
      requests.push(path);
      return path in files ? new Response(files[path]) : new Response("", { status: 404 });
    },
  });
  sources = {
    env: { PATH: tempDir("path"), LIMPET_CACHE: tempDir("cache") },
    kubernetesReleases: `${server.url}k8s`,
    etcdReleases: `${server.url}etcd`,
    progress: (line) => progress.push(line),
  };
});

afterEach(() => server.stop(true));

const place = (dir, name, text) => writeFile(join(dir, name), text, { mode: 0o755 });
const says = async (name) => (await must([await program(name, sources)])).trim();

test("KUBEBUILDER_ASSETS beats PATH, which beats any download", async () => {
  sources.env.KUBEBUILDER_ASSETS = tempDir("assets");
  await place(sources.env.PATH, "kubectl", script("path"));
  expect(await says("kubectl")).toBe("path");
  await place(sources.env.KUBEBUILDER_ASSETS, "kubectl", script("assets"));
  expect(await says("kubectl")).toBe("assets");
  expect(requests).toEqual([]);
});

test("a release is downloaded once, with progress", async () => {
  expect([await says("kubectl"), await says("kubectl")]).toEqual(["downloaded", "downloaded"]);
  expect(requests.filter((path) => path === KUBECTL)).toHaveLength(1);
  expect(progress.at(-1)).toContain("100%");
});

test("a download with the wrong checksum is refused and leaves nothing in the cache", async () => {
  files[KUBECTL] = script("tampered");
  await expect(program("kubectl", sources)).rejects.toThrow(`has the SHA-256 ${sha256(script("tampered"))}`);
  expect(await readdir(join(sources.env.LIMPET_CACHE, `kubernetes-${KUBERNETES_VERSION}`))).toEqual([]);
});

test("etcd is taken out of its archive, checked against its own line of SHA256SUMS", async () => {
  const folder = `etcd-v3.6.5-linux-${GO_ARCH}`;
  const archive = await new Bun.Archive({ [`${folder}/etcd`]: script("etcd") }, { compress: "gzip" }).bytes();
  files[`/etcd/v3.6.5/${folder}.tar.gz`] = archive;
  files["/etcd/v3.6.5/SHA256SUMS"] =
    `${sha256("x")}  etcd-v3.6.5-darwin-arm64.zip\n${sha256(archive)}  ${folder}.tar.gz\n`;
  expect(await says("etcd")).toBe("etcd");
});

test("a conda that fails gives way to the next, and the last to the release", async () => {
  await place(sources.env.PATH, "micromamba", "#!/bin/sh\nexit 1\n");
  const installs = `/bin/mkdir -p "$4/bin"; printf '#!/bin/sh\\necho conda\\n' >"$4/bin/etcd"; /bin/chmod +x "$4/bin/etcd"`;
  await place(sources.env.PATH, "conda", `#!/bin/sh\n${installs}\n`);
  expect([await says("etcd"), await says("kubectl")]).toEqual(["conda", "downloaded"]);
});

test("with no source at all, the error names the ways out", async () => {
  await expect(program("kube-apiserver", sources)).rejects.toThrow(/HTTP 404.*micromamba.*KUBEBUILDER_ASSETS/);
});

test("without conda, containerd 2 gets runc from its release, whose checksums are signed text", async () => {
  files[`/runc/runc.${GO_ARCH}`] = script("runc");
  files["/runc/runc.sha256sum"] =
    `-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n${sha256("x")}  runc.tar.xz\n${sha256(script("runc"))}  runc.${GO_ARCH}\n`;
  expect(await must([join(await runcFolder(sources.env, `${server.url}runc`), "bin/runc")])).toBe("runc\n");
});
