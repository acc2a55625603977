"""The HTTP server of `zsl serve`. All modules but `config` need the `serve` extra."""
