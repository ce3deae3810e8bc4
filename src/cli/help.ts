import { OPTION_GROUPS, type Option } from "../config/options.ts";
import { DEFAULT_CONFIG_FILE } from "../config/places.ts";
import { VERSION } from "../system/version.ts";
import { COMMANDS } from "./commands.ts";

export function mainHelp(): string {
  const commands = Object.entries(COMMANDS).map(
    ([name, { summary }]) => `  ${`limpet ${name}`.padEnd(19)}${summary}\n`,
  );
  return `limpet ${VERSION} makes this device a node of a Kubernetes cluster.

  limpet [settings]  Run the agent
  limpet --once      Check each step to the cluster, change nothing, and exit
${commands.join("")}
Examples:
  sudo limpet join 192.0.2.7:6443 --token TOKEN --discovery-token-ca-cert-hash sha256:HEX
  sudo limpet install && limpet wait --ready
  limpet --kubeconfig node.conf --root-dir ~/.limpet --metered

More: limpet COMMAND --help, limpet help settings, limpet --version
Exit codes: 0 success, 1 a check or the job failed, 2 bad usage or configuration.
`;
}

const WIDTH = 46;

function line(usage: string, help: string): string {
  return `  ${usage.length < WIDTH ? usage.padEnd(WIDTH) : `${usage}\n  ${" ".repeat(WIDTH)}`}${help}\n`;
}

export function settingsHelp(): string {
  const groups = Object.entries(OPTION_GROUPS).map(([title, options]) => {
    const all: [string, Option<unknown>][] = Object.entries(options);
    const lines = all.map(([key, { flag, kind, help }]) =>
      line(flag ? `--${flag} ${kind.placeholder ?? ""}` : `${key} (in the file)`, help),
    );
    return `\n${title}:\n${lines.join("")}`;
  });
  return [
    "Flags beat the config file, and the file beats the defaults, which stand in brackets.\n",
    line("--config PATH", `YAML or JSON (${DEFAULT_CONFIG_FILE}, if it exists)`),
    line("--config-dir PATH", "A folder of *.conf files, which beat that one"),
    ...groups,
  ].join("");
}
