import { expect, test } from "bun:test";
import { rulesScript } from "../../../src/network/rules.ts";
import { servicePorts } from "../../../src/network/service-ports.ts";
import { parsePodCidr } from "../../../src/values/cidr.ts";
import { localPod, service } from "./examples.ts";

const remote = { apiServer: undefined, addressesOf: (name) => (name === "lb.example" ? ["192.0.2.3"] : []) };
const endpoints = (one, pods) => servicePorts([one], pods, remote)[0].endpoints.map(({ ip, port }) => `${ip}:${port}`);
const leaving = localPod(3, { isTerminating: true });
const balanced = (ingress, spec = {}) => service("a", spec, { loadBalancer: { ingress } });

test.each([
  ["a ready pod beats a terminating one", service("a"), [localPod(2), leaving], ["172.16.213.2:8080"]],
  [
    "a terminating pod serves when there is no other",
    service("a"),
    [localPod(2, { isReady: false }), leaving],
    ["172.16.213.3:8080"],
  ],
  ["a pod of another namespace is not selected", service("a"), [localPod(2, { namespace: "other" })], []],
  ["a pod without the named port is not used", service("a"), [localPod(2, { namedPorts: [] })], []],
  ["no selector selects nothing", service("a", { selector: {} }), [localPod(2)], []],
  ["a pod of the other family is not used", service("a", { clusterIPs: ["fd00::5"] }), [localPod(2)], []],
  ["a local pod beats the load balancer", balanced([{ ip: "192.0.2.1" }]), [localPod(2)], ["172.16.213.2:8080"]],
  [
    "the load balancer beats externalIPs",
    balanced([{ ip: "192.0.2.1" }], { externalIPs: ["192.0.2.2"] }),
    [],
    ["192.0.2.1:80"],
  ],
  ["a load balancer may have only a name", balanced([{ hostname: "lb.example" }]), [], ["192.0.2.3:80"]],
  [
    "no Service leads to loopback or a link-local address",
    balanced([{ ip: "127.0.0.1" }, { ip: "169.254.1.1" }]),
    [],
    [],
  ],
])("%s", (_, one, pods, expected) => {
  expect(endpoints(one, pods)).toEqual(expected);
});

test("no text from a Service or a pod gets into the rules", () => {
  const text = '"; flush ruleset';
  const pods = [localPod(2, { name: text })];
  const ports = servicePorts([service(text, { externalIPs: [text], clusterIPs: ["10.96.0.5", text] })], pods, remote);
  const script = rulesScript({
    ranges: [parsePodCidr("172.16.213.0/24")],
    dnsAddresses: [],
    deviceAddresses: [],
    forwardsOnlyPods: [],
    ports,
    pods,
  });
  expect(script).toContain("dnat to 172.16.213.2:8080");
  expect(script).not.toContain("flush");
});
