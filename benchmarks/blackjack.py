"""How often `spec_for`'s intervals hold Blackjack's exact values: python -m benchmarks.blackjack [SEEDS]"""

import sys
from functools import cache

import gymnasium
import numpy as np

from tdstream import sim, spec_for

CARDS = [(card, (4 if card == 10 else 1) / 13) for card in range(1, 11)]
HANDS = [(total, shown, soft) for soft in (0, 1) for total in range(12 if soft else 4, 22) for shown in range(1, 11)]
SIZES = (10_000, 100_000)
# The chance of another card, by the player's total.
POLICIES = {"random": lambda total: 0.5, "sticks on 20": lambda total: 1.0 * (total < 20)}


def with_card(total: int, soft: int, card: int) -> tuple[int, int]:
    hard = total - 10 * soft + card
    return (hard + 10, 1) if (soft or card == 1) and hard <= 11 else (hard, 0)


@cache
def sticking(total: int, dealer: int, soft: int) -> float:
    if dealer >= 17:
        return 1.0 if dealer > 21 else float(np.sign(total - dealer))
    return sum(chance * sticking(total, *with_card(dealer, soft, card)) for card, chance in CARDS)


@cache
def exact(policy: str, total: int, shown: int, soft: int) -> float:
    if total > 21:
        return -1.0
    after = ((chance, *with_card(total, soft, card)) for card, chance in CARDS)
    hitting = sum(chance * exact(policy, more, shown, still_soft) for chance, more, still_soft in after)
    hits = POLICIES[policy](total)
    return hits * hitting + (1 - hits) * sticking(total, *with_card(0, 0, shown))


def main(seeds: int) -> None:
    print(f"Exact value of (13, 2, 1) when sticking on 20: {exact('sticks on 20', 13, 2, 1):.5f}")
    env = gymnasium.make("Blackjack-v1", sab=False)  # else a natural 21 is worth more than others that look the same
    spec, results = spec_for(env, gamma=1), {(policy, size): [] for policy in POLICIES for size in SIZES}
    for seed in range(seeds):
        rows = next(sim.gym_source(env, seed, steps=max(SIZES)))
        for (policy, size), found in results.items():
            hits = POLICIES[policy](rows.state["0"])
            batch = rows.replace(ratio=np.where(rows.action, hits, 1 - hits) / 0.5)[:size]
            model = spec.designed("auto", batch).build("auto")
            model.learn_many(batch)
            estimate = model.estimate()
            truth, (low, high) = [exact(policy, *hand) for hand in HANDS], estimate.interval(HANDS)
            errors = abs(estimate.value(HANDS) - truth)
            found.append([np.mean((low <= truth) & (truth <= high)), np.nanmean(errors), np.nanmedian(high - low) / 2])
    for (policy, size), found in results.items():
        covered, error, margin = np.mean(found, axis=0)
        print(f"{policy}, {size:,} steps: covered {covered:.1%}, mean error {error:.3f}, margin {margin:.3f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
