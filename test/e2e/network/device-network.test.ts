/** `--pod-network device`, with containerd, the reference CNI plugins and the kernel's own nftables. */
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { stringify } from "yaml";
import { nodePath } from "../../support/api.ts";
import { Cluster } from "../../support/cluster.ts";
import {
  addService,
  buildResolvers,
  callUdp,
  get,
  onNetworkOf,
  problemCodes,
  server,
  serveUdp,
  startKubeProxy,
} from "../../support/device-network.ts";
import { Host } from "../../support/host.ts";
import { Network } from "../../support/network.ts";
import {
  agentOptions,
  container,
  containerId,
  isReady,
  mainStatus,
  Site,
  startSite,
  staying,
  untilSummary,
} from "../../support/pods.ts";
import { lacksRoot } from "../../support/tools.ts";

const DUAL_STACK = { ipFamilyPolicy: "RequireDualStack" };
const labelled = (app) => ({ labels: { app } });

describe.skipIf(lacksRoot("the device's own pod network"))("the device's own pod network", () => {
  const stack = new AsyncDisposableStack();
  let network, cluster, host, agent, site, client, web, webService;

  const untilPrints = (script, expected, pod = client) =>
    agent.until(`${script} to print ${expected}`, async () => {
      expect(await site.exec(pod, script)).toMatch(expected);
      return true;
    });
  const fromLan = async (place) => (await network.sh(get(place).replace("5 wget", "2 busybox wget"))).trim();
  const untilGone = (code) => agent.until(`${code} to go`, async () => !(await problemCodes(agent)).includes(code));

  beforeAll(async () => {
    network = stack.use(await Network.create());
    const apiServerFlags = ["--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112"];
    [cluster, host] = await Promise.all([
      Cluster.start({ network, apiServerFlags }),
      Host.start({ network, podCidr: false }),
    ]);
    stack.use(cluster);
    stack.use(host);
    await host.sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
    await Bun.write(host.path("/etc/resolv.conf"), `nameserver ${network.address}\nsearch site.example\n`);
    ({ agent, site } = await startSite(
      cluster,
      host,
      agentOptions({ podNetwork: "device", podCIDR: "172.16.213.0/24,fd00:213::/64" }),
    ));
    const volumes = [{ name: "resolvers", hostPath: { path: await buildResolvers() } }];
    const volumeMounts = [{ name: "resolvers", mountPath: "/resolvers" }];
    const ports = [{ name: "web", containerPort: 8080, hostPort: 8088 }];
    [client, web, webService] = await Promise.all([
      site.run("client", { volumes, containers: [container({ volumeMounts })] }),
      site.run("web", server("web", { ports }), labelled("web")),
      addService(site, "web", { type: "NodePort", ...DUAL_STACK }),
    ]);
    await untilPrints(get("web"), /^web$/);
  }, 300_000);

  afterAll(() => stack.disposeAsync(), 60_000);

  test("a pod calls another by name, and is seen by its own address", async () => {
    expect(await site.exec(client, get(`${webService.spec.clusterIP}/cgi-bin/caller`))).toContain(client.status.podIP);
    expect(await site.exec(client, get(`web.${site.namespace}`))).toBe("web");
    expect(await problemCodes(agent)).toEqual([]);
  });

  test("a Service works over IPv6", async () => {
    const place = `[${webService.spec.clusterIPs[1]}]`;
    expect(await site.exec(client, get(place))).toBe("web");
    expect(await site.exec(web, get(place))).toBe("web");
    expect(await host.sh(get(place).replace("wget", "busybox wget"))).toContain("web");
  });

  test("a pod calls itself through its Service", async () => {
    expect(await site.exec(web, get(webService.spec.clusterIP))).toBe("web");
  });

  test.each(["glibc", "musl"])(
    "%s finds Services by short and full names, while the device's name server is silent",
    async (libc) => {
      await network.sh(
        "nft 'add table ip silent { chain in { type filter hook input priority 0; udp dport 53 drop; }; }'",
      );
      const lookUp = async (name) => (await site.exec(client, `NAME=${name} /resolvers/${libc}`)).split("\n").sort();
      for (const name of ["web", `web.${site.namespace}.svc.cluster.local`])
        expect(await lookUp(name)).toEqual(webService.spec.clusterIPs);
      expect(await lookUp("absent.default.svc.cluster.local")).toEqual(["not found"]);
      await network.sh("nft delete table ip silent");
    },
  );

  test("other names are relayed, and an ExternalName leads to one", async () => {
    const script = `const { decode, encode } = require("${Bun.resolveSync("dns-packet", import.meta.dir)}");
      await Bun.udpSocket({ hostname: "${network.address}", port: 53, socket: { data(s, query, port, ip) {
        const { id, questions, questions: [{ name, type }] } = decode(query);
        const answers = name === "db.example" && type === "A" ? [{ name, type, ttl: 60, data: "192.0.2.9" }] : [];
        s.send(encode({ type: "response", id, flags: 0x180 | (name === "db.example" ? 0 : 3), questions, answers }), port, ip);
      } } })`;
    await using _upstream = Bun.spawn(network.wrap([process.execPath, "-e", script]));
    await site.add("services", "db", { spec: { type: "ExternalName", externalName: "db.example" } });
    for (const libc of ["glibc", "musl"])
      for (const name of ["db.example", "db"]) await untilPrints(`NAME=${name} /resolvers/${libc}`, /^192\.0\.2\.9$/);
  });

  test("a headless Service is answered over TCP too", async () => {
    await addService(site, "members", { clusterIP: "None", selector: { app: "web" } });
    await untilPrints("NAME=members RES_OPTIONS=use-vc /resolvers/glibc", new RegExp(`^${web.status.podIP}$`, "m"));
  });

  test("a neighbour reaches host ports and NodePorts, and with a route still no pod, ClusterIP or DNS", async () => {
    const { address } = host.wire;
    expect(await fromLan(`${address}:8088`)).toBe("web");
    expect(await fromLan(`${address}:${webService.spec.ports[0].nodePort}`)).toBe("web");
    await network.sh(`ip route add 172.16.213.0/24 via ${address}; ip route add 10.96.0.0/16 via ${address}`);
    const connects = (place) => network.sh(`timeout 1 bash -c ': </dev/tcp/${place}' && echo yes || echo no`);
    const places = [
      `${web.status.podIP}/8080`,
      `${webService.spec.clusterIP}/80`,
      "10.96.0.10/53",
      "172.16.213.1/10553",
      `${address}/8088`,
    ];
    expect((await Promise.all(places.map(connects))).join("")).toBe("no\nno\nno\nno\nyes\n");
    await network.sh("ip route del 172.16.213.0/24; ip route del 10.96.0.0/16");
  });

  test("a neighbour cannot reach a host port by a loopback address", async () => {
    const route = `127.0.0.77 via ${host.wire.address} src ${network.address} table local`;
    await network.sh(`echo 1 >/proc/sys/net/ipv4/conf/br0/route_localnet; ip route add ${route}`);
    const page = await fromLan("127.0.0.77:8088");
    await network.sh(`ip route del ${route}`);
    expect(page).not.toBe("web");
  });

  test("a device that was no router carries nothing from one of its links to another, but for Docker's", async () => {
    await using behind = await Network.create();
    const pid = /\d+/.exec(behind.wrap([])[1])[0];
    await behind.sh("ip link del br0");
    await network.sh(`ip link add far netns ${pid} type veth peer name eth1 netns ${host.runtimeProcess.pid}
      ip route add 10.78.0.0/24 via ${host.wire.address}`);
    await behind.sh("ip addr add 10.78.0.2/24 dev far; ip link set far up; ip route add default via 10.78.0.1");
    await host.sh("ip addr add 10.78.0.1/24 dev eth1; ip link set eth1 up");
    const call = "timeout 2 busybox wget -qO- http://10.78.0.2:81 2>&1 || true";
    await untilPrints(get("10.78.0.2:81"), /refused/);
    expect(await network.sh(call)).not.toContain("refused");
    await host.sh("ip link set eth1 down; ip link set eth1 name docker0 up");
    await agent.until("Docker's link to be reached", async () => (await network.sh(call)).includes("refused"));
    await host.sh("ip link del docker0");
    await network.sh("ip route del 10.78.0.0/24");
  });

  test("each of a Service's ports leads to its own target", async () => {
    const ports = [
      { name: "named", port: 80, targetPort: "web" },
      { name: "numbered", port: 81, targetPort: 8080 },
      { name: "closed", port: 82, targetPort: 8082 },
      { name: "udp", port: 80, targetPort: 9000, protocol: "UDP" },
    ];
    await addService(site, "ports", { selector: { app: "web" }, ports });
    await untilPrints([80, 81, 82].map((port) => get(`ports:${port}`)).join("\n"), /^web\nweb\n.*refused$/);
  });

  test("a Service with no pod leads to a load balancer that has only a name", async () => {
    const script = `Bun.serve({ port: 8098, hostname: "${network.address}", fetch: () => new Response("balancer") })`;
    await using _outside = Bun.spawn(network.wrap([process.execPath, "-e", script]));
    await host.sh(`echo ${network.address} lb.example >>/etc/hosts`);
    const { spec } = await addService(site, "balanced", { type: "LoadBalancer", ports: [{ port: 8098 }] });
    const status = { loadBalancer: { ingress: [{ hostname: "lb.example" }] } };
    await cluster.api.patch(`${site.path("services", "balanced")}/status`, { status });
    await untilPrints(get("balanced:8098"), /^balancer$/);
    expect(await host.sh(`busybox wget -qO- http://${spec.clusterIP}:8098`)).toBe("balancer");
    // That is how the agent learns that the name is in use, and is worth another lookup.
    expect(await host.sh("nft list set ip limpet tried")).toContain(`${spec.clusterIP} . 8098`);
  });

  test("the device reaches a host port on localhost, and a Service with no default route", async () => {
    expect(await host.sh("busybox wget -qO- http://127.0.0.1:8088")).toContain("web");
    const script = `ip route del default; ${get(webService.spec.clusterIP).replace("wget", "busybox wget")}; busybox nslookup -type=a web.${site.namespace}.svc.cluster.local 10.96.0.10 || true
      ip route add default via ${network.address}`;
    expect(await host.sh(script)).toMatch(new RegExp(`^web\n.*Address: ${webService.spec.clusterIP}`, "s"));
  });

  test("kubernetes leads to the API server that the agent uses", async () => {
    const script = `console.log(await (await fetch("https://10.96.0.1/livez", { tls: { rejectUnauthorized: false } })).text())`;
    expect(await host.must(await onNetworkOf(host, client, script))).toBe("ok\n");
    expect(await site.exec(client, "echo $KUBERNETES_SERVICE_HOST")).toBe("10.96.0.1");
  });

  test("a Service with no pod refuses every caller at once, and is a problem until it has an external address", async () => {
    const { spec } = await addService(site, "remote", { ports: [{ port: 8099 }] });
    await untilPrints(get("remote:8099"), /refused/);
    const tries = await site.exec(client, `for i in $(seq 12); do ${get(`${spec.clusterIP}:8099`)}; done`);
    expect(tries.match(/refused/g)).toHaveLength(12);
    expect((await agent.untilProblem("service-unreachable")).message).toContain(`${site.namespace}/remote`);
    const script = `Bun.serve({ port: 8099, hostname: "${network.address}", fetch: (request, it) => new Response(it.requestIP(request).address) })`;
    await using _outside = Bun.spawn(network.wrap([process.execPath, "-e", script]));
    await cluster.api.patch(site.path("services", "remote"), { spec: { externalIPs: [network.address] } });
    await untilPrints(get("remote:8099"), new RegExp(`^${host.wire.address}$`));
    await untilGone("service-unreachable");
  });

  describe("with two pods", () => {
    let a, b;
    const seenBy = async (place) =>
      new Set((await site.exec(client, `for i in $(seq 24); do ${get(place)}; done`)).split("\n"));
    const setReady = (pod, isReady) => site.exec(pod, `${isReady ? "touch" : "rm -f"} /tmp/ready`);
    const untilSeen = (place, names) =>
      agent.until(`${place} to lead to ${names}`, async () => [...(await seenBy(place))].sort().join() === names);
    const pair = (name, spec) => addService(site, name, { selector: { app: "pair" }, ...spec });

    beforeAll(async () => {
      [a, b] = await Promise.all([
        site.run("a", server("a"), labelled("pair")),
        site.run("b", server("b", {}, 8081), labelled("pair")),
      ]);
    }, 120_000);

    test("calls go to each one's named port, and to an unready one only with publishNotReadyAddresses", async () => {
      await Promise.all([pair("pair"), pair("all", { publishNotReadyAddresses: true })]);
      await untilSeen("pair", "a,b");
      await setReady(a, false);
      await untilSeen("pair", "b");
      await untilSeen("all", "a,b");
      await setReady(a, true);
    });

    test("session affinity holds while the rules are replaced", async () => {
      await pair("sticky", { sessionAffinity: "ClientIP" });
      await untilPrints(get("sticky"), /^[ab]$/);
      const seen = await seenBy("sticky");
      for (let round = 0; round < 6; round++) {
        await pair(`churn-${round}`);
        await untilPrints(get(`churn-${round}`), /^[ab]$/);
        seen.add(await site.exec(client, get("sticky")));
      }
      expect(seen.size).toBe(1);
    });

    test("a UDP flow from a fixed port leaves an endpoint that is no longer ready", async () => {
      const { spec } = await pair("udp", { ports: [{ port: 900, targetPort: 9000, protocol: "UDP" }] });
      const children = [
        await serveUdp(host, a, "a"),
        await serveUdp(host, b, "b"),
        await callUdp(host, client, spec.clusterIP, 900),
      ];
      const first = await agent.until("a reply", () => children[2].output.at(-2));
      await setReady({ a, b }[first], false);
      await agent.until("a reply from the other", () => children[2].output.at(-2) !== first);
      await setReady({ a, b }[first], true);
      await Promise.all(children.map((child) => child.stop("SIGKILL")));
    });
  });

  test("through a restart of the agent a connection lives, a lookup waits, and the Services are not listed again", async () => {
    await agent.until(
      "the Services to be stored",
      async () => (await agent.status()).pods.find(({ name }) => name === "web").offline.survives,
    );
    const lists = async () =>
      (await cluster.audit(agent.name)).filter(
        ({ verb, requestURI }) => verb === "list" && requestURI.startsWith("/api/v1/services"),
      ).length;
    const before = await lists();
    const held = site.exec(
      client,
      `(printf 'GET / HTTP/1.0\\r\\n'; touch /tmp/open; until [ -e /tmp/go ]; do sleep 0.1; done; printf '\\r\\n') | nc ${webService.spec.clusterIP} 80`,
    );
    await untilPrints("ls /tmp", /open/);
    await agent.stop("SIGKILL");
    const lookups = ["", "use-vc"].map((option) =>
      site.exec(
        client,
        `touch /tmp/asked${option}; NAME=web RES_OPTIONS='${option} timeout:2 attempts:5' /resolvers/glibc`,
      ),
    );
    expect(
      await site.exec(
        client,
        `until [ -e /tmp/asked -a -e /tmp/askeduse-vc ]; do sleep 0.1; done; sleep 0.3; ${get(webService.spec.clusterIP)}`,
      ),
    ).toBe("web");
    await agent.start();
    for (const lookup of lookups) expect(await lookup).toContain(webService.spec.clusterIP);
    await agent.untilReady();
    await site.exec(client, "touch /tmp/go");
    expect(await held).toMatch(/web$/);
    await addService(site, "later", { selector: { app: "web" } });
    await untilPrints(get("later"), /^web$/);
    expect([before, await lists()]).toEqual([1, 1]);
  });

  test.each(["flush ruleset", "flush table ip limpet"])("after nft %s the rules return", async (command) => {
    await host.sh(`nft ${command}`);
    await untilPrints(`timeout 1 wget -qO- http://${webService.spec.clusterIP} || true`, /^web$/);
  });

  test.each([
    ["its policy", "policy drop;"],
    ["its last rule", "ct state established accept; counter reject;"],
  ])("a firewall that drops by %s is a problem, until its remedy is followed", async (_, rules) => {
    await host.sh(`nft 'add table ip other { chain out { type filter hook forward priority 0; ${rules} }; }'`);
    const { remedy } = await agent.untilProblem("pod-network-blocked");
    await host.sh(remedy.split("boot: ")[1]);
    await untilGone("pod-network-blocked");
    expect(await site.exec(client, get(webService.spec.clusterIP))).toBe("web");
    await host.sh("nft delete table ip other");
  });

  test("a firewall that cannot be listed is a problem, and is checked once it can be", async () => {
    const nft = await host.sh("command -v nft");
    const refusing = `#!/bin/sh\n[ "$1" != list ] && exec /run/nft "$@"\n`;
    await host.sh(`cp ${nft} /run/nft; echo ${btoa(refusing)} | base64 -d >/run/refusing; chmod +x /run/refusing
      mount --bind /run/refusing ${nft}
      nft 'add table ip other { chain out { type filter hook forward priority 0; reject; }; }'`);
    expect((await agent.untilProblem("pod-support-failing")).message).toContain("table ip other");
    await host.sh(`umount -l ${nft}`);
    await agent.untilProblem("pod-network-blocked");
    await untilGone("pod-support-failing");
    await host.sh("nft delete table ip other");
  });

  test("--once names a policy of drop in the older iptables", async () => {
    await host.sh("iptables-legacy -P FORWARD DROP");
    const { stdout } = await agent.run(["--once"]);
    await host.sh("iptables-legacy -P FORWARD ACCEPT");
    expect(stdout).toContain("iptables-legacy -I FORWARD -s 172.16.213.0/24 -j ACCEPT");
  });

  test("--once calls a Service from a test pod, and fails when the device's firewall keeps pods from DNS", async () => {
    const check = async () =>
      JSON.parse((await agent.run(["--once", "--output=json"])).stdout).checks.find(
        ({ name }) => name === "service-path",
      );
    expect(await check()).toMatchObject({ status: "ok", detail: expect.stringContaining("the agent's DNS") });
    await host.sh(
      "nft 'add table ip other { chain in { type filter hook input priority 0; iifname \"veth*\" tcp dport 10553 reject with tcp reset; }; }'",
    );
    expect((await check()).problem.code).toBe("pod-network-blocked");
    await host.sh("nft delete table ip other");
  });

  test("a flood of lookups is cut to the stated rate, and another pod is still answered", async () => {
    const script = `const query = require("${Bun.resolveSync("dns-packet", import.meta.dir)}").encode({ questions: [{ name: "cluster.local", type: "A" }] });
      let replies = 0;
      const socket = await Bun.udpSocket({ socket: { data: () => replies++, error() {} } });
      const beganMs = performance.now();
      for (let round = 0; round < 300; round++, await Bun.sleep(5)) for (let at = 0; at < 50; at++) socket.send(query, 53, "10.96.0.10");
      console.log(replies / (1 + (performance.now() - beganMs) / 1000));
      socket.close()`;
    const flood = host.must(await onNetworkOf(host, web, script));
    expect(await site.exec(client, get("web"))).toBe("web");
    expect(Number(await flood)).toBeWithin(1, 501);
  });

  test("while the device itself has an address in the pods' range, the rules give way", async () => {
    await host.sh("ip addr add 172.16.213.200/32 dev eth0");
    expect((await agent.untilProblem("pod-network-failed")).remedy).toContain("podCIDR");
    expect(await host.sh("nft list tables")).not.toContain("limpet");
    await host.sh("ip addr del 172.16.213.200/32 dev eth0");
    await untilPrints(get("web"), /^web$/);
  });

  test("join suggests the setting on a device with no CNI config", async () => {
    await using bare = await Host.start({ network, podCidr: false });
    const joining = await bare.prepareAgent(cluster, { kubeconfig: false });
    expect((await joining.run(cluster.joinArgs())).stdout).toContain("--pod-network device");
  });

  test("a pod of kube-proxy is held, and the warning's patch keeps it off", async () => {
    const labels = { "k8s-app": "kube-proxy" };
    await site.add("daemonsets", "kube-proxy", {
      spec: {
        selector: { matchLabels: labels },
        template: { metadata: { labels }, spec: { nodeName: host.name, hostNetwork: true, containers: [container()] } },
      },
    });
    const { remedy } = await agent.untilProblem("network-pod-held");
    const pods = () => cluster.api.list(`${site.path("pods")}?labelSelector=k8s-app`);
    expect((await pods()).map(({ status }) => status.phase)).toEqual(["Pending"]);
    const [, words, patch] = /kubectl (.*) '(.*)'$/.exec(remedy);
    await cluster.kubectl([...words.split(" "), patch]);
    await agent.until("the pod to go", async () => (await pods()).length === 0);
    await untilGone("network-pod-held");
  });

  test("beside the real kube-proxy, Services answer as they do with kube-proxy alone", async () => {
    const { spec } = await addService(site, "empty");
    const proxy = await startKubeProxy(cluster, host, "172.16.213.0/24");
    await agent.until("kube-proxy's rules", async () =>
      (await host.sh("nft list table ip kube-proxy")).includes(spec.clusterIP),
    );
    const places = [
      webService.spec.clusterIP,
      `${webService.spec.clusterIP}:81`,
      spec.clusterIP,
      `${host.wire.address}:${webService.spec.ports[0].nodePort}`,
    ];
    const answers = async () =>
      (await site.exec(client, places.map(get).join("\n"))).replace(/.*refused/g, "refused").split("\n");
    const ours = await answers();
    agent.process.signal("SIGSTOP");
    await host.sh("nft delete table ip limpet");
    const theirs = await answers();
    agent.process.signal("SIGCONT");
    await proxy.stop("SIGKILL");
    await host.sh("nft flush ruleset");
    await untilPrints(get("web"), /^web$/);
    expect(ours).toEqual(["web", "refused", "refused", "web"]);
    expect(theirs).toEqual(ours);
  });

  test("with the defaults, pods talk by name after a reboot with no network, and turning it off removes all", async () => {
    await using device = await Host.start({ network, podCidr: false });
    const manifests = join(device.dir, "manifests");
    const flags = [`--pod-manifest-path=${manifests}`];
    const own = await device.prepareAgent(cluster, {
      ...agentOptions({ podNetwork: "device", clusterDNS: undefined, clusterDomain: undefined }, flags),
    });
    const once = JSON.parse((await own.run(["--once", "--output=json"])).stdout).checks;
    expect(
      once
        .filter(({ name }) => /^(runtime|network-kernel|cni-plugins|service-path)$/.test(name))
        .map(({ status }) => status),
    ).toEqual(["ok", "ok", "ok", "ok"]);
    const place = await Site.create(cluster, device, own);
    const metadata = { name: "broker", namespace: place.namespace, ...labelled("broker") };
    await Bun.write(
      join(manifests, "broker.yaml"),
      stringify({ apiVersion: "v1", kind: "Pod", metadata, spec: server("broker") }),
    );
    await (await own.start()).untilReady();
    await addService(place, "broker");
    const command = staying("until wget -qO- http://broker; do sleep 0.2; done");
    const sensor = await place.run("sensor", {
      automountServiceAccountToken: false,
      containers: [container({ command })],
    });
    await place.untilOutput("sensor", /^broker$/m);
    await own.until(
      "the forecast to be yes",
      async () => (await own.status()).pods.filter(({ offline }) => offline.survives).length === 2,
    );
    await addService(place, "once");
    await place.run("once", { restartPolicy: "Never" }, labelled("once"));
    await untilSummary(own, "sensor", "to be in doubt", ({ offline }) => /Service \S+once/.test(offline.reason));
    await place.api.delete(place.path("pods", "once"));
    await untilSummary(own, "sensor", "to survive", ({ offline }) => offline.survives);

    await device.wire.cut();
    await device.reboot();
    await device.sh("ip route del default; echo 0 >/proc/sys/net/ipv4/ip_forward");
    await own.start();
    await place.untilOutput("sensor", /^broker$/m, "main", 1);
    await device.wire.heal();
    await place.untilPod("sensor", "to show its new container", (pod) => containerId(pod) !== containerId(sensor));

    await own.stop();
    await own.start(["--pod-cidr=172.16.77.0/24"]);
    const hasMoved = (pod) => isReady(pod) && pod.status.podIP.startsWith("172.16.77.");
    const moved = await place.untilPod("sensor", "to move to the new range", hasMoved);
    await place.untilOutput("sensor", /^broker$/m, "main", mainStatus(moved).restartCount);

    await own.stop();
    await own.start(["--pod-network=cni"]);
    expect((await own.untilProblem("pod-network-changed")).message).toContain("sensor");
    const left = `nft list tables; ip route show table all proto 108; ip -o addr show lo; ls ${device.containerd.dir}/cni`;
    expect(await device.sh(left)).not.toMatch(/limpet|172\.16|10\.96/);
    expect(await device.sh("cat /proc/sys/net/ipv4/ip_forward")).toBe("0");
    await device.sh("mkdir -p /run/limpet-network/busy; mount -t tmpfs tmpfs /run/limpet-network/busy");
    await device.containerd.configureNetwork("10.88.0.0/24");
    await place.untilPod("sensor", "to move to the cluster's network", (pod) => pod.status.podIP.startsWith("10.88."));
    expect((await own.untilProblem("pod-support-failing")).message).toContain("what is left");
    await device.sh("umount /run/limpet-network/busy");
    await own.until("the state file to go", async () => !(await Bun.file(join(own.rootDir, "network.json")).exists()));
    expect((await cluster.api.get(nodePath(device.name))).metadata.labels).not.toContainKey("limpet/network");
  }, 300_000);
});
