import { OPTION_GROUPS, type Option } from "../config/options.ts";
import { DEFAULT_CONFIG_FILE } from "../config/settings.ts";
import { VERSION } from "../system/version.ts";

const HEAD = `limpet ${VERSION} makes this device a node of a Kubernetes cluster.

Usage:
  limpet [flags]                            Run the agent
  limpet --once [--write] [--output json]   Check each step to the cluster, change nothing, and exit
  limpet join HOST:PORT --token TOKEN --discovery-token-ca-cert-hash sha256:HEX
                                            Get a node certificate, and store the settings given
  limpet wait [--ready] [--timeout 155s]    Wait until the local agent is healthy, or Ready
  limpet status [--output json]             Show what the running agent knows
  limpet install | uninstall [--purge]      Put the binary and its systemd unit in place, or remove them
  limpet gateway [manifest] --help          Carry logs and exec to devices behind NAT; runs in the cluster
  limpet upgrade [--from URL] [--key FILE]  Fetch, verify and install a signed release
  limpet --version

Examples:
  # Join with what \`kubeadm token create --print-join-command\` prints, and run as a service
  limpet join 192.0.2.7:6443 --token-file token.txt --discovery-token-ca-cert-hash sha256:HEX
  limpet install && limpet wait --ready

  # Find out why the node is not Ready
  limpet --once

  # Run without root, on a metered link, with a kubeconfig that you have
  limpet --kubeconfig node.conf --root-dir ~/.limpet --metered --node-labels site=harbour

Exit codes: 0 success, 1 a check or the job failed, 2 bad usage or configuration.
`;

const WIDTH = 46;

function line(usage: string, help: string): string {
  return `  ${usage.length < WIDTH ? usage.padEnd(WIDTH) : `${usage}\n  ${" ".repeat(WIDTH)}`}${help}\n`;
}

export function helpText(): string {
  const groups = Object.entries(OPTION_GROUPS).map(([title, options]) => {
    const all: [string, Option<unknown>][] = Object.entries(options);
    const lines = all.map(([key, { flag, kind, help }]) =>
      line(flag ? `--${flag} ${kind.placeholder ?? ""}` : `${key} (in the file)`, help),
    );
    return `\n${title}:\n${lines.join("")}`;
  });
  return [
    HEAD,
    "\nFlags beat the config file, and the file beats the defaults, which stand in brackets.\n",
    line("--config PATH", `YAML or JSON (${DEFAULT_CONFIG_FILE}, if it exists)`),
    line("--config-dir PATH", "A folder of *.conf files, which beat that one"),
    ...groups,
    "\nFor join:\n",
    line("--token TOKEN, --token-file PATH", 'The bootstrap token; "-" reads it from standard input'),
    line("--discovery-token-ca-cert-hash sha256:HEX", "The CA to trust; may be repeated"),
    line("--timeout DURATION", "How long to wait for approval (15m)"),
  ].join("");
}
