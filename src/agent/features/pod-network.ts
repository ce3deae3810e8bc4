/** Gives pods their network, Services and DNS on the device itself. */

import { RuntimeClient, unmetCondition } from "../../cri/client.ts";
import type { Runtime } from "../../cri/runtime.ts";
import { ApiRouteFollower } from "../../network/api-route.ts";
import { BalancerAddresses } from "../../network/balancer-addresses.ts";
import { CniKeeper } from "../../network/cni-keeper.ts";
import { NETWORK_LABEL } from "../../network/conflicts.ts";
import { DeviceNetwork } from "../../network/device-network.ts";
import { LocalPods } from "../../network/local-pods.ts";
import { NetworkState } from "../../network/network-state.ts";
import { attachPod } from "../../network/pod-attachment.ts";
import { selectedPods } from "../../network/service-ports.ts";
import { ServiceStore } from "../../network/service-store.ts";
import { TurnOff } from "../../network/turn-off.ts";
import type { PodView } from "../../pods/lookup.ts";
import type { PodNetwork } from "../../pods/pod-network.ts";
import { CALL_TIMEOUT_MS } from "../../pods/runtime/runtime-facts.ts";
import { POD_UID_LABEL } from "../../pods/spec/traits.ts";
import { Topic } from "../../system/async.ts";
import { Backoff, retry } from "../../system/backoff.ts";
import { lookUpHost } from "../../transport/dial/resolver.ts";
import type { Contribution, Core, Services } from "../feature.ts";

export { checkDevice } from "../../network/checks.ts";

async function hasSandbox(runtime: Runtime, uid: string, signal: AbortSignal): Promise<boolean> {
  const filter = { labels: { [POD_UID_LABEL]: uid } };
  return (await runtime.call("ListPodSandbox", { filter }, signal, CALL_TIMEOUT_MS)).sandboxes.length > 0;
}

export async function start(core: Core): Promise<Contribution> {
  const { settings, system, loops, problems, api, client, signal } = core;
  const { clock, random, disk } = system;
  const state = await NetworkState.load(disk, settings.rootDir, problems);
  const store = new ServiceStore({ rootDir: settings.rootDir, system, api, problems });
  const pods = new LocalPods(disk);
  const apiRoute = new ApiRouteFollower({ system, link: client.link, store, state });
  const balancers = new BalancerAddresses(clock, lookUpHost);
  const network = new DeviceNetwork({ settings, system, problems, store, pods, apiRoute, balancers });
  const cni = new CniKeeper({ settings, system, problems, state });
  const runtime = new RuntimeClient(settings.containerRuntimeEndpoint ?? "", clock);

  await Promise.all([state.update(), store.load(), pods.load()]);
  // The feature that runs pods starts after this one, so the rules and DNS are up before the first stored pod.
  await network.sync(signal);
  loops.start("pod-network", (own, pulse) => network.run(own, pulse));
  loops.start("service-watch", (own) => store.watch(own));
  loops.start("service-store", (own) => store.keepStored(own));
  loops.start("api-route", (own) => apiRoute.run(own));
  loops.start("cni-config", (own) => cni.run(runtime, own));
  loops.start("stored-endpoints", (own) => {
    const forget = (): Promise<void> => pods.forgetUnconfirmed((uid) => hasSandbox(runtime, uid, own));
    return retry(clock, new Backoff(random, 1000, 10_000), own, forget, () => {});
  });

  const podNetwork: PodNetwork = {
    attach: (handle, hooks) =>
      attachPod({ ranges: settings.podCIDR, problems, pods, cni, network, apiRoute, stopping: signal }, handle, hooks),
    offlineRisk({ spec }): string | undefined {
      if (spec.readinessGates?.length) return "its readiness gates need the API server, so no Service would lead to it";
      if (!network.works || !cni.isInUse) return "the device's pod network is not set up";
      return store.isStored ? undefined : "the cluster's Services have not been stored";
    },
    servicesOnlyOf: (names) =>
      [...(store.services?.values() ?? [])].flatMap((service) => {
        const selected = selectedPods(service, pods.list());
        const isLost =
          selected.length > 0 && selected.every(({ namespace, name }) => names.has(`${namespace}/${name}`));
        return isLost ? service.metadata : [];
      }),
  };
  return { labels: { labels: () => ({ [NETWORK_LABEL]: "device" }), changed: new Topic() }, services: { podNetwork } };
}

export async function turnOff(
  { settings, system, loops, problems, view, signal }: Core,
  services: Services,
): Promise<Contribution> {
  const isNetworkReady = async (own: AbortSignal): Promise<boolean> => {
    const status = await services.runtime?.call("Status", {}, own, CALL_TIMEOUT_MS);
    return status !== undefined && !unmetCondition(status, "NetworkReady");
  };
  const pods = (): PodView[] | undefined => services.pods?.all();
  const removal = new TurnOff({ rootDir: settings.rootDir, system, problems, view, pods, isNetworkReady });
  // Before any pod starts, so that none is given an address in the network that is going.
  await removal.dismantle(signal);
  loops.start("pod-network-removal", (own) => removal.run(own));
  const podNetwork: PodNetwork = { attach: (handle, hooks) => removal.attach(handle, hooks) };
  return { labels: { labels: () => ({ [NETWORK_LABEL]: null }), changed: new Topic() }, services: { podNetwork } };
}
