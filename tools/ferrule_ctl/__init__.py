"""ferrulectl: operates a running Ferrule server through its RPC socket."""
