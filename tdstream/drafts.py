"""Drafts a spec from a log or from an environment, and imports only what that one needs."""

from typing import Any

from tdstream.draft_text import DraftedSpec


def spec_for(source: Any, *, gamma: float, **options: Any) -> DraftedSpec:
    """A spec for a log or a Gymnasium environment, with one model, `auto`. Print it to see what was inferred.

        spec = tdstream.spec_for(log, gamma=0.97, reward="paid", trajectory="member", terminated="left")
        spec = tdstream.spec_for(gymnasium.make("CartPole-v1"), gamma=0.99, control=True)

    With `control=True`, the model learns a policy. `features` and `lam` override the model's, and `name` the spec's.
    A log also takes the keys of `[columns]`. There, `state` lists the state's columns, which by default are all that
    play no other role and are not ids or times; as a dict, it gives each one's entry in `[state]`, or None to infer it.
    """
    if hasattr(type(source), "step") and hasattr(source, "observation_space"):
        from tdstream.sim.drafting import spec_for as for_environment

        return for_environment(source, gamma=gamma, **options)
    from tdstream.files.drafting import spec_for as for_log

    return for_log(source, gamma=gamma, **options)
