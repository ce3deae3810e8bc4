/** Where the API server is, and how it is known. */
export interface Endpoint {
  server: URL;
  /** PEM. Without it, the system's store is trusted. */
  ca: string | undefined;
  serverName: string | undefined;
  insecure: boolean;
  proxy: URL | undefined;
}

/** All that a connection is made with. A connection serves one ConnectionConfig, compared by identity, for its whole life. */
export interface ConnectionConfig {
  endpoint: Endpoint;
  pair: { certificatePem: string; keyPem: string } | undefined;
  /** Sent with each request: the bearer token, if there is one. */
  headers: Record<string, string | string[]>;
  /** Throws once the credential has expired, which it may have done since `current` gave it. */
  checkUnexpired?(): void;
  /** TLS offers no post-quantum key exchange. */
  isClassical?: boolean;
}

export interface CredentialSource {
  /** The same object until the credential changes. Never one known to be expired: it throws the problem instead. */
  current(signal: AbortSignal): Promise<ConnectionConfig>;
  /** Told of a 401. Resolves to whether there is another credential now, so that a replay is worth it. */
  rejected(config: ConnectionConfig, signal: AbortSignal): Promise<boolean>;
  /** Told of each reply that shows the credential to be good. */
  accepted?(config: ConnectionConfig): void;
}

export function anonymous(endpoint: Endpoint): ConnectionConfig {
  return { endpoint, pair: undefined, headers: {} };
}

export function fixedCredential(config: ConnectionConfig): CredentialSource {
  return { current: async (): Promise<ConnectionConfig> => config, rejected: async (): Promise<boolean> => false };
}
