/**
 * Which addresses are API servers'. Devices' streams come from those, but a node may also open its stream straight to
 * the gateway's port. So one node's word holds only for calls to that node.
 */
export class ApiServers {
  /** By address, the nodes whose latest streams came from there. */
  readonly #nodes = new Map<string, Set<string>>();
  readonly #addressOf = new Map<string, string>();

  forget(node: string): void {
    const before = this.#addressOf.get(node) ?? "";
    this.#nodes.get(before)?.delete(node);
    if (this.#nodes.get(before)?.size === 0) this.#nodes.delete(before);
    this.#addressOf.delete(node);
  }

  noteStream(node: string, address: string): void {
    this.forget(node);
    this.#addressOf.set(node, address);
    this.#nodes.set(address, (this.#nodes.get(address) ?? new Set<string>()).add(node));
  }

  isOneFor(node: string, address: string): boolean {
    const nodes = this.#nodes.get(address);
    return nodes !== undefined && (nodes.has(node) || nodes.size > 1);
  }
}
