"""ferrulectl: operates a running Ferrule server through its RPC socket."""

VERSION = "0.1.0"  # as in meson.build
