"""The HTTP API, the live page and metrics."""
