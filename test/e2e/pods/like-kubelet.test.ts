/** One set of manifests on limpet and on the real kubelet: containers must see the same, and statuses say the same. */

import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { GrpcChannel } from "../../../src/grpc/client.ts";
import { AllocatableReply, GetReply, GetRequest, ListReply } from "../../../src/pods/devices/pod-resources.ts";
import { realClock } from "../../../src/system/clock.ts";
import { condition, type Json } from "../../support/api.ts";
import { TestPlugin } from "../../support/device-plugin.ts";
import { Host } from "../../support/host.ts";
import { BUSYBOX } from "../../support/images.ts";
import { base64 } from "../../support/kubeconfig.ts";
import { PodSigner } from "../../support/pod-signer.ts";
import {
  agentOptions,
  container,
  FEATURE_GATES,
  isReady,
  mainStatus,
  OWN_STOP_SIGNAL,
  podCluster,
  Site,
  staying,
} from "../../support/pods.ts";
import { lacksRoot } from "../../support/tools.ts";
import { until } from "../../support/wait.ts";

const ENVIRONMENT = "env | sort";
const NAMING = "hostname; cat /etc/hosts; sort /etc/resolv.conf";
const PRIVILEGES = `id; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status; cat /proc/self/oom_score_adj
  touch /probe; awk '{print $2, substr($4, 1, 2)}' /proc/mounts | grep -v thermal_throttle | sort`;
const FILES = `cd /v; find . | grep -v '/\\.\\.' | sort | while read f; do stat -L -c '%n %F %a %u:%g' $f; done
  find -L . -type f | grep -v -e '/\\.\\.' -e token -e annotations | sort | xargs tail -v
  awk '$2 ~ /^.v/ {print $2, $3 == "tmpfs", substr($4, 1, 2)}' /proc/mounts | sort`;
const LIMITS = `cd /sys/fs/cgroup; cat memory.max cpu.max cpu.weight memory/memory.limit_in_bytes cpu/cpu.shares cpu/cpu.cfs_quota_us 2>/dev/null
  grep -o 'kubepods.*/pod' /proc/self/cgroup | sort -u; cat /proc/self/oom_score_adj`;
const podLimits = ({ metadata }: Json): string =>
  `find /sys/fs/cgroup -name pod${metadata.uid} | sort | while read d; do
  cd $d; cat memory.max cpu.max cpu.weight memory.limit_in_bytes cpu.shares cpu.cfs_quota_us 2>/dev/null || true; done`;

const field = (fieldPath: string): Json => ({ fieldRef: { fieldPath } });
const resource = (name: string, divisor?: string): Json => ({
  resourceFieldRef: { containerName: "main", resource: name, divisor },
});
const printing = (script: string, fields: Json = {}): Json[] => [
  container({ command: staying(`{ ${script}\n} 2>&1; echo DONE`), ...fields }),
];
const exiting = (script: string, fields: Json = {}): Json[] => [
  container({ command: ["sh", "-c", script], ...fields }),
];

const VOLUMES = [
  { name: "scratch", emptyDir: {} },
  { name: "memory", emptyDir: { medium: "Memory", sizeLimit: "4Mi" } },
  { name: "config", configMap: { name: "config" } },
  {
    name: "chosen",
    configMap: {
      name: "config",
      defaultMode: 0o400,
      items: [
        { key: "a", path: "deep/er/a", mode: 0o755 },
        { key: "b.c", path: "b" },
      ],
    },
  },
  { name: "absent", configMap: { name: "absent", optional: true } },
  { name: "secret", secret: { secretName: "secret", defaultMode: 0o600 } },
  {
    name: "down",
    downwardAPI: {
      items: [
        { path: "labels", ...field("metadata.labels") },
        { path: "note", ...field("metadata.annotations['note']") },
        { path: "cpu", ...resource("requests.cpu", "1m") },
      ],
    },
  },
  {
    name: "all",
    projected: { sources: [{ secret: { name: "secret" } }, { serviceAccountToken: { path: "token", audience: "x" } }] },
  },
];
const MOUNTS = [
  ...VOLUMES.map(({ name }) => ({ name, mountPath: `/v/${name}` })),
  { name: "config", mountPath: "/v/one-file", subPath: "a" },
  { name: "scratch", mountPath: "/v/part", subPathExpr: "made/$(PART)", readOnly: true },
];
const withVolumes = (securityContext: Json): Json => ({
  securityContext,
  volumes: VOLUMES,
  containers: printing(FILES, { volumeMounts: MOUNTS, env: [{ name: "PART", value: "here" }] }),
});

const recursive = (recursiveReadOnly: string): Json => ({
  volumes: [{ name: "v", hostPath: { path: "/run/outer" } }],
  containers: printing("touch /v/x /v/inner/x", {
    volumeMounts: [{ name: "v", mountPath: "/v", readOnly: true, recursiveReadOnly }],
  }),
});

/** Pods whose output is compared. */
const SEEING: Record<string, Json> = {
  environment: {
    containers: printing(`${ENVIRONMENT}; echo "$0" "$@"`, {
      args: ["$(PLAIN)", "$$(PLAIN)", "$(NOPE)", "$(WEB_SERVICE_PORT)"],
      workingDir: "/tmp",
      resources: { requests: { cpu: "15m" }, limits: { memory: "65M", cpu: "1100m" } },
      envFrom: [
        { configMapRef: { name: "config" }, prefix: "C_" },
        { secretRef: { name: "secret" } },
        { secretRef: { name: "absent", optional: true } },
      ],
      env: [
        { name: "PLAIN", value: "x" },
        { name: "EXPANDED", value: "$(PLAIN)-$(LATER)-$$(PLAIN)-$$$(C_a)-$PLAIN-$(-$" },
        { name: "LATER" },
        { name: "password", value: "overridden" },
        { name: "KEY", valueFrom: { configMapKeyRef: { name: "config", key: "b.c" } } },
        { name: "SECRET", valueFrom: { secretKeyRef: { name: "secret", key: "password" } } },
        { name: "UNSET", valueFrom: { configMapKeyRef: { name: "config", key: "none", optional: true } } },
        ...[
          "metadata.name",
          "metadata.namespace",
          "metadata.uid",
          "metadata.labels['app']",
          "spec.nodeName",
          "spec.serviceAccountName",
          "status.hostIP",
          "status.podIPs",
        ].map((path, at) => ({ name: `FIELD_${at}`, valueFrom: field(path) })),
        { name: "CPU", valueFrom: resource("limits.cpu") },
        { name: "MEMORY", valueFrom: resource("limits.memory", "1Mi") },
      ],
    }),
  },
  "no-links": { enableServiceLinks: false, containers: printing(`${ENVIRONMENT}; ${NAMING}; ${PRIVILEGES}`) },
  named: {
    hostname: "box",
    subdomain: "sub",
    hostAliases: [{ ip: "192.0.2.9", hostnames: ["a.test", "b.test"] }],
    dnsConfig: { nameservers: ["192.0.2.53"], searches: ["x.test"], options: [{ name: "ndots", value: "2" }] },
    containers: printing(NAMING),
  },
  "host-network": { hostNetwork: true, containers: printing(`${NAMING}; ls /sys/class/net | grep ^eth`) },
  "own-dns": {
    dnsPolicy: "None",
    dnsConfig: { nameservers: ["192.0.2.53"] },
    shareProcessNamespace: true,
    containers: printing(`${NAMING}; cat /proc/1/comm`),
  },
  volumes: withVolumes({}),
  "volumes-grouped": withVolumes({ runAsUser: 1000, fsGroup: 2000 }),
  nested: {
    volumes: VOLUMES,
    containers: printing(
      `${FILES}; ls /var/run/secrets/* /var/run/secrets/*/*; grep -c 'v/c/tls .*noswap' /proc/mounts`,
      {
        volumeMounts: [
          { name: "config", mountPath: "/v/c" },
          { name: "secret", mountPath: "/v/c/tls/" },
          { name: "scratch", mountPath: "/v/c/x/y" },
          { name: "all", mountPath: "/var/run/secrets" },
        ],
      },
    ),
  },
  "expanding-probe": {
    containers: printing("until cat /tmp/seen 2>/dev/null; do sleep 1; done", {
      env: [{ name: "USER", value: "app" }],
      lifecycle: { postStart: { exec: { command: ["sh", "-c", "echo '$(USER)' >/tmp/hook"] } } },
      readinessProbe: {
        exec: { command: ["sh", "-c", "echo '$(USER) $(NONE)' | cat - /tmp/hook >/tmp/new; mv /tmp/new /tmp/seen"] },
        timeoutSeconds: 30,
      },
    }),
  },
  confined: {
    securityContext: {
      ...{
        runAsUser: 1000,
        runAsGroup: 3000,
        supplementalGroups: [4000],
        runAsNonRoot: true,
        seccompProfile: { type: "RuntimeDefault" },
      },
      sysctls: [{ name: "net.ipv4.ip_local_port_range", value: "2000 3000" }],
    },
    containers: printing(`${PRIVILEGES}; cat /proc/sys/net/ipv4/ip_local_port_range`, {
      securityContext: {
        runAsUser: 1001,
        readOnlyRootFilesystem: true,
        allowPrivilegeEscalation: false,
        capabilities: { drop: ["ALL"], add: ["NET_BIND_SERVICE"] },
      },
    }),
  },
  privileged: {
    hostPID: true,
    hostIPC: true,
    volumes: [{ name: "log", hostPath: { path: "/var/log", type: "Directory" } }],
    containers: printing(
      "grep ^Cap /proc/self/status; cat /proc/1/comm; grep ' /host ' /proc/self/mountinfo | grep -c shared:",
      {
        securityContext: { privileged: true },
        volumeMounts: [{ name: "log", mountPath: "/host", mountPropagation: "Bidirectional" }],
      },
    ),
  },
  burstable: {
    containers: printing(LIMITS, {
      resources: { requests: { cpu: "50m", memory: "20Mi" }, limits: { cpu: "700m", memory: "64Mi" } },
    }),
  },
  guaranteed: { containers: printing(LIMITS, { resources: { limits: { cpu: "300m", memory: "48Mi" } } }) },
  "pod-level": {
    resources: { requests: { cpu: "40m", memory: "30Mi" }, limits: { cpu: "400m", memory: "56Mi" } },
    containers: printing(LIMITS),
  },
  overridden: { hostnameOverride: "box.site.test", hostname: "other", subdomain: "sub", containers: printing(NAMING) },
  "env-file": {
    volumes: [{ name: "v", emptyDir: {} }],
    initContainers: exiting(`printf "# note\\n\\nA=one two\\nB=x=y\\n" >/v/env`, {
      name: "init",
      volumeMounts: [{ name: "v", mountPath: "/v" }],
    }),
    containers: printing("env | grep ^MY_ | sort", {
      env: [
        { name: "MY_A", valueFrom: { fileKeyRef: { volumeName: "v", path: "env", key: "A" } } },
        { name: "MY_B", valueFrom: { fileKeyRef: { volumeName: "v", path: "env", key: "B" } } },
        { name: "MY_C", valueFrom: { fileKeyRef: { volumeName: "v", path: "env", key: "C", optional: true } } },
        { name: "MY_D", value: "$(MY_A)!" },
      ],
    }),
  },
  "if-possible": recursive("IfPossible"),
};

/** The same, for what needs containerd 2. */
const SEEING_ON_2: Record<string, Json> = {
  recursive: recursive("Enabled"),
  "image-volume": {
    volumes: [{ name: "v", image: { reference: BUSYBOX } }],
    containers: printing("ls /v; touch /v/x", { volumeMounts: [{ name: "v", mountPath: "/v" }] }),
  },
  "own-users": {
    hostUsers: false,
    volumes: VOLUMES,
    containers: printing(`awk '{print $1, $2 != 0, $3}' /proc/self/[ug]id_map; id; touch /v/scratch/x; ${FILES}`, {
      volumeMounts: MOUNTS.slice(0, -1),
    }),
  },
  unmasked: {
    hostUsers: false,
    containers: printing("grep -c ' /proc/' /proc/mounts", { securityContext: { procMount: "Unmasked" } }),
  },
};

const phase = (name: string) => (pod: Json) => pod.status.phase === name;
const waiting = (reason: string) => (pod: Json) => mainStatus(pod).state.waiting.reason === reason;
const finished = (name: string) => (pod: Json) =>
  phase(name)(pod) &&
  pod.status.conditions.some((it: Json) => it.type === "PodReadyToStartContainers" && it.status === "False");
const hasLimit = (memory: string) => (pod: Json) => mainStatus(pod).resources.limits.memory === memory;
const init = (fields: Json): Json[] => [container({ name: "init", ...fields })];

/** Pods whose status is compared, once it has settled. */
const SAYING: Record<string, [spec: Json, settled: (pod: Json) => unknown]> = {
  running: [
    { initContainers: [...init({ command: ["true"] }), container({ name: "side", restartPolicy: "Always" })] },
    isReady,
  ],
  unsorted: [{ containers: [container({ name: "z" }), container({ name: "a" })] }, isReady],
  succeeded: [
    { restartPolicy: "OnFailure", containers: exiting("printf bye >/dev/termination-log") },
    finished("Succeeded"),
  ],
  failed: [
    {
      restartPolicy: "Never",
      containers: exiting("echo one; echo two; exit 3", { terminationMessagePolicy: "FallbackToLogsOnError" }),
    },
    finished("Failed"),
  ],
  "init-failed": [{ restartPolicy: "Never", initContainers: init({ command: ["false"] }) }, finished("Failed")],
  initializing: [{ initContainers: init({}) }, (pod) => pod.status.initContainerStatuses[0].state.running],
  unready: [{ containers: [container({ readinessProbe: { exec: { command: ["false"] } } })] }, phase("Running")],
  "no-image": [
    { containers: [container({ image: "localhost/none:1", imagePullPolicy: "Never" })] },
    waiting("ErrImageNeverPull"),
  ],
  "no-key": [
    {
      containers: [
        container({ env: [{ name: "X", valueFrom: { configMapKeyRef: { name: "config", key: "none" } } }] }),
      ],
    },
    waiting("CreateContainerConfigError"),
  ],
  sized: [
    {
      securityContext: { runAsUser: 7, runAsGroup: 8, supplementalGroups: [9, 300] },
      containers: [container({ resources: { requests: { cpu: "10m" }, limits: { cpu: "0.5", memory: "32Mi" } } })],
    },
    isReady,
  ],
  "own-policy": [{ containers: exiting("exit 3", { restartPolicy: "Never" }) }, finished("Failed")],
  "own-init-policy": [{ initContainers: init({ command: ["false"], restartPolicy: "Never" }) }, finished("Failed")],
  "restart-rule": [
    {
      restartPolicy: "Never",
      volumes: [{ name: "v", emptyDir: {} }],
      containers: exiting("[ -e /v/ran ] && exec sleep 9999; touch /v/ran; exit 42", {
        volumeMounts: [{ name: "v", mountPath: "/v" }],
        restartPolicy: "Never",
        restartPolicyRules: [{ action: "Restart", exitCodes: { operator: "In", values: [42] } }],
      }),
    },
    (pod) => isReady(pod) && mainStatus(pod).restartCount === 1,
  ],
  "wrong-node": [{ nodeSelector: { site: "elsewhere" } }, phase("Failed")],
  "wrong-os": [{ os: { name: "windows" } }, phase("Failed")],
  "too-big": [{ containers: [container({ resources: { requests: { cpu: "9999" } } })] }, phase("Failed")],
  "unsafe-sysctl": [{ securityContext: { sysctls: [{ name: "net.core.somaxconn", value: "1024" }] } }, phase("Failed")],
};

function gist({ status }: Json): Json {
  const state = ({ running, terminated, waiting }: Json = {}): Json =>
    running ? "running" : terminated ? [terminated.exitCode, terminated.reason, terminated.message] : waiting;
  const brief = ({ name, ready, started, restartCount, image, imageID, ...rest }: Json): Json => ({
    ...{ name, ready, started, restartCount, image, imageID },
    state: state(rest.state),
    lastState: state(rest.lastState),
    resources: rest.resources,
    allocatedResources: rest.allocatedResources,
    user: rest.user,
    volumeMounts: rest.volumeMounts?.map((it: Json) => ({ ...it, name: it.name.replace(/access-.*/, "") })),
  });
  return {
    ...{ phase: status.phase, reason: status.reason, qosClass: status.qosClass, hostIP: status.hostIP },
    message: status.message?.replace(/used: \d+/, "used: N"),
    hasStartTime: Boolean(status.startTime),
    conditions: status.conditions
      ?.map(({ type, status, reason, message }: Json) => `${type} ${status} ${reason} ${message}`)
      .sort(),
    containers: [...(status.initContainerStatuses ?? []), ...(status.containerStatuses ?? [])].map(brief),
  };
}

/** Fails with the last difference if the two never come to be the same. */
async function untilEqual(look: () => Promise<unknown[]>): Promise<void> {
  const compare = async (): Promise<boolean> => {
    const [ours, theirs] = await look();
    expect(ours).toEqual(theirs);
    return true;
  };
  await until("limpet and the kubelet to agree", compare, { intervalMs: 500 });
}

describe.skipIf(lacksRoot("the comparison with the kubelet")).each([1, 2] as const)(
  "beside the kubelet, on containerd %d",
  (containerdVersion) => {
    const seeing = { ...SEEING, ...(containerdVersion === 2 && SEEING_ON_2) };
    let hosts: Host[] = [];
    let sites: Site[] = [];

    beforeAll(async () => {
      const { network, cluster } = await podCluster();
      const [ours, theirs] = await Promise.all([1, 2].map(() => Host.start({ network, containerdVersion })));
      hosts = [ours, theirs];
      for (const host of hosts) await host.sh("mkdir -p /run/outer/inner; mount -t tmpfs tmpfs /run/outer/inner");
      sites = await Promise.all(hosts.map((host) => Site.create(cluster, host)));
      for (const [at, site] of sites.entries()) {
        await site.add("configmaps", "config", {
          data: { a: "1", "b.c": "$(PLAIN)" },
          binaryData: { raw: base64("bytes") },
        });
        await site.add("secrets", "secret", { data: { password: base64("p w") } });
        const ports = [
          { name: "web-ui", port: 80 },
          { name: "dns", port: 53, protocol: "UDP" },
        ];
        await site.add("services", "web", { spec: { clusterIP: `10.96.0.${containerdVersion}0${1 + at}`, ports } });
        await site.add("services", "headless", { spec: { clusterIP: "None", ports } });
      }
      // They start last, so that the Services are in their first lists.
      const agent = await ours.startAgent(cluster, agentOptions());
      const kubelet = await theirs.startKubelet(cluster, {
        config: { clusterDomain: "cluster.local", featureGates: FEATURE_GATES },
      });
      sites[0].agent = agent;
      await Promise.all([agent.untilReady(), cluster.api.untilReady(theirs.name, () => kubelet.output)]);
    }, 240_000);

    afterAll(() => Promise.all(hosts.map((host) => host.powerCut())), 60_000);

    /** Replaces what must differ between two devices. */
    function neutral(text: string, site: Site, { metadata, status }: Json): string {
      const names = {
        [site.namespace]: "NAMESPACE",
        [site.host.name]: "NODE",
        [metadata.uid]: "UID",
        [status.hostIP]: "HOST_IP",
      };
      return Object.entries(names)
        .reduce((result, [name, stand]) => result.replaceAll(name, stand), text)
        .replace(/10\.88\.0\.\d+/g, "POD_IP")
        .replace(/10\.96\.0\.[12]0[12]/g, "SERVICE_IP");
    }

    const metadata = { labels: { app: "x", "example.com/tier": "edge" }, annotations: { note: 'a "b"\n\té' } };

    test.concurrent.each(Object.keys(seeing))("the container of the pod %s sees the same", async (name) => {
      const [ours, theirs] = await Promise.all(
        sites.map(async (site) => {
          const pod = await site.run(name, seeing[name], metadata);
          return neutral(await site.untilOutput(name, /DONE/), site, pod);
        }),
      );
      expect(ours).toBe(theirs);
    });

    test.concurrent.each(Object.entries(SAYING))(
      "the status of the pod %s says the same",
      async (name, [spec, settled]) => {
        await Promise.all(sites.map((site) => site.create(name, spec)));
        const look = (site: Site): Promise<Json> =>
          site
            .untilPod(name, "to settle", settled)
            .then((pod) => JSON.parse(neutral(JSON.stringify(gist(pod)), site, pod)));
        // The kubelet may take several writes to get there.
        await untilEqual(() => Promise.all(sites.map(look)));
      },
    );

    const RESIZES: Record<string, [resizePolicy: Json[], resources: Json, settled: (pod: Json) => unknown]> = {
      grown: [
        [],
        { requests: { cpu: "30m", memory: "24Mi" }, limits: { cpu: "900m", memory: "80Mi" } },
        hasLimit("80Mi"),
      ],
      shrunk: [[], { requests: { cpu: "10m" }, limits: { cpu: "100m", memory: "32Mi" } }, hasLimit("32Mi")],
      restarted: [
        [{ resourceName: "memory", restartPolicy: "RestartContainer" }],
        { limits: { memory: "80Mi" } },
        (pod) => hasLimit("80Mi")(pod) && mainStatus(pod).restartCount === 1,
      ],
      infeasible: [
        [],
        { requests: { cpu: "999" }, limits: { cpu: "999" } },
        (pod) => condition(pod, "PodResizePending"),
      ],
    };

    test.concurrent.each(Object.entries(RESIZES))(
      "the resize of the pod %s ends the same",
      async (name, [resizePolicy, resources, settled]) => {
        const before = { requests: { cpu: "20m", memory: "16Mi" }, limits: { cpu: "500m", memory: "64Mi" } };
        await Promise.all(
          sites.map(async (site) => {
            await site.run(name, { containers: [container({ resizePolicy, resources: before })] });
            await site.resize(name, resources);
          }),
        );
        const isOver = (pod: Json): unknown => settled(pod) && isReady(pod) && !condition(pod, "PodResizeInProgress");
        const look = async (site: Site): Promise<Json> => {
          const pod = await site.untilPod(name, "to be resized", isOver);
          const { conditions, containers } = gist(pod);
          return [conditions, containers, pod.status.observedGeneration, await site.exec(pod, LIMITS)];
        };
        // limpet's first word counts. The kubelet may show a resize's condition one write before its generation.
        const ours = await look(sites[0]);
        await untilEqual(async () => [ours, await look(sites[1])]);
      },
    );

    test.concurrent("a resize for which another pod leaves no room is deferred the same", async () => {
      const containers = [container({ resources: { requests: { cpu: "10m" } } })];
      const [ours, theirs] = await Promise.all(
        sites.map(async (site) => {
          await Promise.all(["deferred", "neighbour"].map((name) => site.run(name, { containers })));
          const { cpu } = (await site.api.get(`/api/v1/nodes/${site.host.name}`)).status.allocatable;
          await site.resize("deferred", { requests: { cpu } });
          const pod = await site.untilPod("deferred", "to wait", (it) => condition(it, "PodResizePending"));
          const { reason, message } = condition(pod, "PodResizePending");
          return [reason, message.replace(/used: \d+/, "used: N"), mainStatus(pod).allocatedResources];
        }),
      );
      expect(ours[0]).toBe("Deferred");
      expect(ours).toEqual(theirs);
    });

    test.concurrent("stopSignal works the same, or is refused where the runtime would ignore it", async () => {
      const outcome = async (site: Site): Promise<Json> => {
        const pod = await site.run("signalled", OWN_STOP_SIGNAL);
        await site.untilOutput("signalled", /SET/);
        return [mainStatus(pod).stopSignal, await site.expire("signalled")];
      };
      if (await hosts[0].containerd.isAtLeast("2.3")) {
        expect(await Promise.all(sites.map(outcome))).toEqual(sites.map(() => ["SIGUSR1", 7]));
      } else {
        expect(await sites[0].refusalOf("signalled", OWN_STOP_SIGNAL)).toContain("lifecycle.stopSignal");
        expect((await outcome(sites[1]))[1]).toBe(0);
      }
    });

    test.concurrent("a subPath of an image volume shows the same, or is refused before containerd 2.2", async () => {
      const spec = {
        volumes: [{ name: "v", image: { reference: BUSYBOX } }],
        containers: printing("ls /v", { volumeMounts: [{ name: "v", mountPath: "/v", subPath: "bin" }] }),
      };
      if (!(await hosts[0].containerd.isAtLeast("2.2")))
        return expect(await sites[0].refusalOf("image-part", spec)).toMatch(/does not support .*image volume/);
      await Promise.all(sites.map((site) => site.create("image-part", spec)));
      const [ours, theirs] = await Promise.all(sites.map((site) => site.untilOutput("image-part", /DONE/)));
      expect(ours).toMatch(/^sh$/m);
      expect(ours).toBe(theirs);
    });

    test.concurrent("a pod gets the same trust bundle, and the same kind of certificate", async () => {
      using signer = await PodSigner.start(sites[0].api);
      const script = "cd /v; stat -L -c '%n %a %u' *; cat ca.pem none.pem; grep -e ----- ECDSAP256.pem";
      const containers = printing(script, { volumeMounts: [{ name: "certificates", mountPath: "/v" }] });
      const [ours, theirs] = await Promise.all(
        sites.map(async (site) => {
          await site.run("certified", { volumes: [signer.volume("ECDSAP256")], containers });
          return site.untilOutput("certified", /DONE/);
        }),
      );
      expect(ours).toContain(signer.authority.cert);
      expect(ours).toBe(theirs);
    });

    test.concurrent("a plugin in plugins_registry is found, and the pod-resources socket tells who has its device", async () => {
      using plugins = new DisposableStack();
      const [ours, theirs] = await Promise.all(
        hosts.map(async (host, at) => {
          const site = sites[at];
          const plugin = plugins.use(new TestPlugin("example.com/found", ["a"]));
          await plugin.waitInRegistry(host);
          const isOffered = async (): Promise<boolean> =>
            (await site.api.get(`/api/v1/nodes/${host.name}`)).status.allocatable[plugin.resource] === "1";
          await until("the device to be offered", isOffered);
          await until("the plugin to be told", () => plugin.calls.length > 0);
          await site.run("holder", { containers: [container({ resources: { limits: { [plugin.resource]: 1 } } })] });
          const channel = new GrpcChannel(
            { path: join(host.dir, "lib/kubelet/pod-resources/kubelet.sock") },
            realClock(),
          );
          plugins.defer(() => channel.close());
          const call = (method: string, request = new Uint8Array()): Promise<Buffer> =>
            channel.call(`/v1.PodResourcesLister/${method}`, request, 30_000, new AbortController().signal);
          const listed = ListReply.decode(await call("List")).pods.find(({ name }) => name === "holder");
          const got = GetReply.decode(
            await call("Get", GetRequest.encode({ name: "holder", namespace: site.namespace })),
          );
          const allocatable = AllocatableReply.decode(await call("GetAllocatableResources"));
          return [plugin.calls[0], listed?.containers, got.pod.containers, allocatable];
        }),
      );
      expect(ours[1]).toEqual([{ name: "main", devices: [{ resource: "example.com/found", ids: ["a"] }] }]);
      expect(ours).toEqual(theirs);
    });

    test("the Nodes declare the same runtime handlers and features", async () => {
      const [ours, theirs] = await Promise.all(sites.map(({ api, host }) => api.get(`/api/v1/nodes/${host.name}`)));
      expect(ours.status.runtimeHandlers?.length).toBe(containerdVersion === 2 ? 2 : undefined);
      expect(ours.status.runtimeHandlers).toEqual(theirs.status.runtimeHandlers);
      expect(Boolean(ours.status.features.supplementalGroupsPolicy)).toBe(
        Boolean(theirs.status.features?.supplementalGroupsPolicy),
      );
    });

    const resources = { limits: { cpu: "100m", memory: "48Mi" } };

    test.concurrent.each([
      ["container", { containers: [container({ resources })] }],
      ["pod", { resources }],
    ])("a pod's own cgroup has the same limits, if they are set for the %s", async (name, spec) => {
      const [ours, theirs] = await Promise.all(
        sites.map(async (site, at) => hosts[at].sh(podLimits(await site.run(`limited-${name}`, spec)))),
      );
      expect(ours).toContain(String(48 << 20));
      expect(ours).toBe(theirs);
    });
  },
);
