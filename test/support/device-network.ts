/** A device with `--pod-network device`, and callers and servers for its pods. */
import { join } from "node:path";
import type { Agent } from "./agent.ts";
import type { Json } from "./api.ts";
import { tempDir } from "./cleanup.ts";
import type { Cluster } from "./cluster.ts";
import type { Host } from "./host.ts";
import { container, containerId, type Site, staying } from "./pods.ts";
import { type Child, must } from "./process.ts";
import { debianPackages, program } from "./tools.ts";

/** A pod that answers HTTP on port 8080 with its name, and is ready while /tmp/ready exists. */
export function server(name: string, fields: Json = {}, port = 8080): Json {
  const script = `mkdir -p /tmp/www/cgi-bin; cd /tmp/www; echo ${name} >index.html; touch /tmp/ready
    printf '#!/bin/sh\\necho; echo $REMOTE_ADDR' >cgi-bin/caller; chmod +x cgi-bin/caller; httpd -p ${port}`;
  const readinessProbe = {
    exec: { command: ["test", "-e", "/tmp/ready"] },
    periodSeconds: 1,
    timeoutSeconds: 20,
    failureThreshold: 1,
  };
  const ports = [{ name: "web", containerPort: port }];
  return {
    automountServiceAccountToken: false,
    containers: [container({ command: staying(script), ports, readinessProbe, ...fields })],
  };
}

/** Prints the page, or why there is none. */
export const get = (place: string): string => `timeout 5 wget -qO- http://${place} 2>&1 || true`;

export function addService(site: Site, name: string, spec: Json = {}): Promise<Json> {
  return site.add("services", name, {
    spec: { selector: { app: name }, ports: [{ name: "web", port: 80, targetPort: "web" }], ...spec },
  });
}

/** A command that runs `script` with Bun on the pod's network. */
export async function onNetworkOf(host: Host, pod: Json, script: string): Promise<string[]> {
  const pid = (await host.containerd.tasks()).get(containerId(pod));
  return ["nsenter", `--net=/proc/${pid}/ns/net`, process.execPath, "-e", script];
}

/** Answers each datagram to port 9000 with `text`. */
export async function serveUdp(host: Host, pod: Json, text: string): Promise<Child> {
  const script = `await Bun.udpSocket({ hostname: "0.0.0.0", port: 9000, socket: { data: (s, _, port, ip) => s.send("${text}", port, ip), error() {} } })`;
  return host.spawn(await onNetworkOf(host, pod, script));
}

/** Sends from one port ten times a second, and prints each reply. */
export async function callUdp(host: Host, pod: Json, ip: string, port: number): Promise<Child> {
  const script = `const s = await Bun.udpSocket({ socket: { data: (_, reply) => console.log(String(reply)), error() {} } });
    setInterval(() => { try { s.send("x", ${port}, "${ip}"); } catch {} }, 100)`;
  return host.spawn(await onNetworkOf(host, pod, script));
}

/** It declares what it calls, since Debian's musl comes without headers. Both libraries lay `addrinfo` out alike. */
const LOOKUP = `
  struct info { int flags, family, type, protocol; unsigned size; void *address; char *name; struct info *next; };
  int getaddrinfo(), getnameinfo(), puts(); char *getenv(); void exit();
  int main() {
    struct info hints = { .type = 1 }, *found; char text[64];
    if (getaddrinfo(getenv("NAME"), 0, &hints, &found)) { puts("not found"); exit(0); }
    for (; found; found = found->next) { getnameinfo(found->address, found->size, text, 64, 0, 0, 1); puts(text); }
    exit(0);
  }`;

/** A folder to mount at /resolvers. `NAME=x /resolvers/glibc` prints the addresses of x, and so does `musl`. */
export async function buildResolvers(): Promise<string> {
  await debianPackages("musl", "g++");
  const dir = tempDir("resolvers");
  await Bun.write(join(dir, "lookup.c"), LOOKUP);
  await must(
    [
      "sh",
      "-ec",
      `cp -L /lib/ld-musl-*.so.1 libc.so; gcc -std=gnu17 -w -static -o glibc lookup.c
    gcc -std=gnu17 -w -nostdlib -o musl -l:Scrt1.o lookup.c -L. -l:libc.so -Wl,--dynamic-linker=/resolvers/libc.so`,
    ],
    { cwd: dir },
  );
  return dir;
}

export async function startKubeProxy(cluster: Cluster, host: Host, podCidr: string): Promise<Child> {
  const { cert, key } = await cluster.ca.issue("CN=system:kube-proxy");
  const user = { "client-certificate-data": btoa(cert), "client-key-data": btoa(key) };
  await Bun.write(host.path("/var/lib/kube-proxy.conf"), cluster.kubeconfig(user));
  return host.spawn([
    await program("kube-proxy"),
    ...["--kubeconfig=/var/lib/kube-proxy.conf", "--proxy-mode=nftables", `--cluster-cidr=${podCidr}`],
    // The table's size belongs to the whole machine.
    ...["--conntrack-max-per-core=0", "--oom-score-adj=0", `--hostname-override=${host.name}`],
  ]);
}

export async function problemCodes(agent: Agent): Promise<string[]> {
  return (await agent.status()).problems.map(({ code }: Json) => code);
}
