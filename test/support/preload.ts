/** Loaded once per `bun test` run (see bunfig.toml), so this hook follows the last file. */
import { afterAll } from "bun:test";
import { cleanUp } from "./cleanup.ts";
import "./process.ts";

afterAll(cleanUp, 120_000);
