import { join } from "node:path";
import * as v from "valibot";
import type { Api } from "../kube/api.ts";
import { Informer } from "../kube/informer.ts";
import type { ProblemBoard } from "../problems/board.ts";
import { problem } from "../problems/problem.ts";
import { sleep, Topic } from "../system/async.ts";
import { reasonOf } from "../system/errors.ts";
import { noteGarbage } from "../system/garbage.ts";
import { StateFile } from "../system/state-file.ts";
import type { System } from "../system/system.ts";
import { SERVICES_FILE } from "./network-state.ts";
import { API_SERVICE, type Service, ServiceSchema, serviceName } from "./service.ts";

const Stored = v.object({ version: v.literal(1), resourceVersion: v.string(), items: v.array(ServiceSchema) });
const Watched = v.object({
  ...ServiceSchema.entries,
  metadata: v.object({ ...ServiceSchema.entries.metadata.entries, resourceVersion: v.string() }),
});
const List = v.object({ items: v.nullish(v.array(ServiceSchema), []) });

/** Room for about 100,000 Services. */
const MAX_STORED_BYTES = 32 << 20;
/** The pause after a write grows with the file, so Services that keep changing cost the disk about 10 kB a second. */
const PAUSE_MS = { least: 1000, perService: 25 };
const GARBAGE_PER_SERVICE = 4096;

interface StoreParts {
  rootDir: string;
  system: Pick<System, "clock" | "random" | "disk">;
  api: Api;
  problems: ProblemBoard;
}

/** The cluster's Services, followed by one watch and kept on the disk. Pods' comings and goings never touch them. */
export class ServiceStore {
  readonly changed = new Topic();
  /** By namespace/name. Undefined until they have been read from the disk or from the API server. */
  services: Map<string, Service> | undefined;
  /** Whether the disk has them as they are now. */
  isStored = false;
  #version = "";
  readonly #file: StateFile<v.InferOutput<typeof Stored>>;

  constructor(private readonly parts: StoreParts) {
    const path = join(parts.rootDir, SERVICES_FILE);
    this.#file = new StateFile(parts.system.disk, path, Stored, { maxBytes: MAX_STORED_BYTES });
  }

  async load(): Promise<void> {
    const stored = await this.#file.read().catch((error) => this.#reportDisk("read", error));
    if (!stored) return;
    this.services = new Map(stored.items.map((service) => [serviceName(service), service]));
    this.#version = stored.resourceVersion;
    this.isStored = true;
  }

  watch(signal: AbortSignal): Promise<never> {
    const { api, system, problems } = this.parts;
    const informer = new Informer(api, system, {
      path: "/api/v1/services",
      schema: Watched,
      notOlderThan: this.#version || undefined,
      resume: () => this.#storedVersionIfUsable(signal),
      // Every event of the collection comes here, so the last one's version does not age.
      quiet: () => api.isEndToEnd,
      onList: (items, version) => {
        const listed = new Map(items.map((item) => [serviceName(item), v.parse(ServiceSchema, item)]));
        this.services = listed;
        this.#noteChange(version);
        noteGarbage(GARBAGE_PER_SERVICE * items.length);
      },
      onEvent: (type, item) => {
        const name = serviceName(item);
        const service = type === "DELETED" ? undefined : v.parse(ServiceSchema, item);
        if (Bun.deepEquals(service, this.services?.get(name))) return;
        if (service) this.services?.set(name, service);
        else this.services?.delete(name);
        this.#noteChange(item.metadata.resourceVersion);
      },
      onHealth: (error) => problems.report("services watch", error === undefined ? undefined : api.ownProblem(error)),
    });
    return informer.run(signal);
  }

  async keepStored(signal: AbortSignal): Promise<never> {
    const { system, problems } = this.parts;
    for (;;) {
      while (this.isStored || !this.services) await this.changed.next(system.clock, Infinity, signal);
      const [resourceVersion, items] = [this.#version, [...this.services.values()]];
      try {
        await this.#file.write({ version: 1, resourceVersion, items });
        this.isStored = resourceVersion === this.#version;
        problems.report("services file", undefined);
      } catch (error) {
        this.#reportDisk("write", error);
      }
      await sleep(system.clock, Math.max(PAUSE_MS.least, PAUSE_MS.perService * items.length), signal);
    }
  }

  /** A restart pays for no list, unless this is another cluster. One that has gone back in time refuses the version. */
  async #storedVersionIfUsable(signal: AbortSignal): Promise<string | undefined> {
    const uid = this.services?.get(API_SERVICE)?.metadata.uid;
    if (!uid) return undefined;
    const query = { fieldSelector: "metadata.name=kubernetes", resourceVersion: this.#version };
    const call = { method: "GET", path: "/api/v1/namespaces/default/services", query } as const;
    const { items } = await this.parts.api.call(call, List, signal);
    return items[0]?.metadata.uid === uid ? this.#version : undefined;
  }

  #noteChange(version: string): void {
    this.#version = version;
    this.isStored = false;
    this.changed.publish();
  }

  #reportDisk(action: "read" | "write", error: unknown): undefined {
    const message = `cannot ${action} the stored Services in ${this.#file.path}: ${reasonOf(error)}`;
    this.parts.problems.report("services file", problem("services-not-stored", message));
  }
}
