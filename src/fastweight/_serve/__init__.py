"""The completion server. Only this package needs the `serve` extra."""
