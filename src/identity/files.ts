/** The files that say who this device is. */
import { basename, dirname } from "node:path";
import { ConfigError } from "../config/config-error.ts";
import type { Settings } from "../config/settings.ts";
import type { System } from "../system/system.ts";
import { KubeconfigFile } from "./sources/kubeconfig-file.ts";
import { CertificateStore } from "./store.ts";
import { CaStore } from "./trust/ca-store.ts";

export interface IdentityFiles {
  kubeconfig: KubeconfigFile;
  bootstrap: KubeconfigFile | undefined;
  store: CertificateStore;
  caStore: CaStore;
}

export async function openIdentityFiles(
  settings: Settings,
  system: Pick<System, "disk" | "env">,
): Promise<IdentityFiles> {
  const { rootDir, caConfigMap, bootstrapKubeconfig, certDir, given } = settings;
  const caStore = new CaStore(system.disk, rootDir, caConfigMap !== undefined);
  const kubeconfig = new KubeconfigFile(system, settings.kubeconfig, "--kubeconfig", caStore);
  const bootstrap = bootstrapKubeconfig
    ? new KubeconfigFile(system, bootstrapKubeconfig, "--bootstrap-kubeconfig", caStore)
    : undefined;
  const certificate = (await kubeconfig.load().catch(() => undefined))?.config.user.pair?.certificate;
  // A kubelet's kubeconfig leads to that kubelet's certificate folder.
  const isKubelets = certificate?.kind === "file" && basename(certificate.path) === "kubelet-client-current.pem";
  const folder = isKubelets && !given.has("certDir") ? dirname(certificate.path) : certDir;
  return { kubeconfig, bootstrap, caStore, store: new CertificateStore(system.disk, folder) };
}

/** Throws a `ConfigError` for a mistake in the files. A file that the agent can replace, or wait for, is not one. */
export async function checkIdentityFiles(
  { kubeconfig, bootstrap, store }: IdentityFiles,
  settings: Settings,
): Promise<void> {
  const canBootstrap = Boolean(await bootstrap?.load());
  const loaded = await kubeconfig.load().catch((error: unknown) => {
    if (!canBootstrap) throw error;
  });
  if (!loaded && !bootstrap && settings.given.has("kubeconfig")) {
    const remedy = "Correct the path, run limpet join to write it, or give --bootstrap-kubeconfig.";
    throw new ConfigError("--kubeconfig", `there is no file ${kubeconfig.path}`, remedy);
  }
  const certificate = loaded?.config.user.pair?.certificate;
  const isStore = certificate?.kind === "file" && certificate.path === store.currentPath;
  if (!loaded || isStore || bootstrap || (await store.previous()).length > 0) return;
  await kubeconfig.staticCredential(loaded.config);
}
