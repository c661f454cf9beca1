"""Column names that need no entry in `[columns]`: ours, and those of Gymnasium, D4RL, Minari and Stable Baselines."""

USUAL = {
    "state": ("state", "states", "observation", "observations", "obs"),
    "next_state": ("next_state", "next_states", "next_observation", "next_observations", "next_obs"),
    "reward": ("reward", "rewards"),
    "action": ("action", "actions"),
    "trajectory": ("trajectory", "episode", "episode_id"),
    "terminated": ("terminated", "terminals", "terminations", "terminal"),
    "truncated": ("truncated", "timeouts", "truncations"),
    "start": ("episode_starts", "episode_start"),
    "time": ("time",),
    "duration": ("duration",),
    "ratio": ("ratio",),
}
# Everyday words, which in a log that needs [columns] at all may well mean something else.
EVERYDAY = ("time", "duration", "ratio")
# Set at time limits as well as at terminations, so the user must say which it is.
AMBIGUOUS = ("done", "dones")

EXPORT_MARK = "tdstream_format"  # this column of an exported file holds EXPORT_VERSION
EXPORT_VERSION = 1

USUAL_NAMES = {name + part for names in USUAL.values() for name in names for part in ("", "_0")} | {EXPORT_MARK}
