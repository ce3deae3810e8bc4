/** Runs in a guest: a device plugin that gives nothing but CDI names, like `example.com/probe=one`. */
import { TestPlugin } from "../support/device-plugin.ts";

const plugin = new TestPlugin("example.com/probe", ["one"]);
plugin.grant = (ids) => ({ cdiDevices: ids.map((id) => ({ name: `${plugin.resource}=${id}` })) });
await plugin.start({ dir: "/var" });
