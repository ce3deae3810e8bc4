/** Which of systemd's files a device gets. */
import unit from "../../build/limpet.service" with { type: "text" };
import containersDropIn from "../../build/limpet-containers.conf" with { type: "text" };
import crioDropIn from "../../build/limpet-crio-containers.conf" with { type: "text" };
import oldSystemdDropIn from "../../build/limpet-old-systemd.conf" with { type: "text" };
import podsDropIn from "../../build/limpet-pods.conf" with { type: "text" };
import podsUserDropIn from "../../build/limpet-pods-user.conf" with { type: "text" };
import clockDropIn from "../../build/limpet-set-clock.conf" with { type: "text" };
import type { Settings } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import {
  CLOCK_DROP_IN,
  CONTAINERD_DROP_IN,
  CRIO_DROP_IN,
  ENVIRONMENT_DROP_IN,
  OLD_SYSTEMD_DROP_IN,
  PODS_DROP_IN,
  PODS_USER_DROP_IN,
  UNIT,
} from "./files.ts";
import { isOverrideOutdated } from "./last-good-environment.ts";
import { systemctl } from "./service.ts";

/** It brought StateDirectory and UnsetEnvironment. */
const LEAST_SYSTEMD = 235;
const SYSTEM_SERVICE_GROUP_SINCE = 239;

/** Each file's text by its path, or undefined for one that must not exist. The .deb has a unit of its own. */
export type Units = Record<string, string | undefined>;

/** Throws if systemd is too old for the unit. */
export async function unitsFor(system: System, settings: Settings, packaged: boolean): Promise<Units> {
  const version = Number(/^systemd (\d+)/.exec(await systemctl(system, "--version"))?.[1]);
  if (version < LEAST_SYSTEMD) {
    throw new Error(
      `the unit needs systemd ${LEAST_SYSTEMD} or later, and this is ${version}. Write a unit of your own that runs limpet as root, with Restart=always.`,
    );
  }
  const runsPods = settings.containerRuntimeEndpoint !== undefined;
  return {
    ...(!packaged && { [UNIT]: unit }),
    [PODS_DROP_IN]: runsPods ? podsDropIn : undefined,
    [PODS_USER_DROP_IN]: runsPods ? podsUserDropIn : undefined,
    [CONTAINERD_DROP_IN]: runsPods ? containersDropIn : undefined,
    [CRIO_DROP_IN]: runsPods ? crioDropIn : undefined,
    ...((await isOverrideOutdated(system)) && { [ENVIRONMENT_DROP_IN]: undefined }),
    [CLOCK_DROP_IN]: settings.setClock ? clockDropIn : undefined,
    [OLD_SYSTEMD_DROP_IN]: version < SYSTEM_SERVICE_GROUP_SINCE ? oldSystemdDropIn : undefined,
  };
}
