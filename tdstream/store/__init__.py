"""The only part that talks to Redis: keys, the log, leases, checkpoints, estimates and the local server."""
