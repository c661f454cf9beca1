"""python -m benchmarks.trust_quality: how well `rank` chooses among models, over many data sets."""

import numpy as np

from tdstream import LSTD, rank, sim
from tdstream.features import Fourier, Interpolated, Polynomial, Tabular, Tiles

SEEDS = 30
WALK = sim.long_walk()
RICHNESS = [
    Polynomial(1, 0),
    Fourier([0], [999], 1),
    Interpolated([0, 300, 700, 999]),
    Fourier([0], [999], 20),
    Tabular(1000),
]
CHOICES = {
    "λ, with ten groups of 100 states": [(Tiles([-0.5], [999.5], 1, 10), lam) for lam in (0, 0.4, 0.8, 0.9, 1)],
    "five feature sets × three λ": [(features, lam) for features in RICHNESS for lam in (0, 0.8, 1)],
}


def regret(choices, episodes: int, seed: int) -> float:
    """The true RMS error of the model that `rank` puts first, over that of the best one."""
    batch, truth, weights = WALK.episodes(episodes, seed), WALK.values(), WALK.distribution()
    models = {str(number): LSTD(features, 1.0, lam) for number, (features, lam) in enumerate(choices)}
    for model in models.values():
        model.learn_many(batch)
    estimates = {name: model.estimate() for name, model in models.items()}
    errors = {
        name: np.sqrt(weights @ (np.nan_to_num(estimate.value(np.arange(1000))) - truth) ** 2)
        for name, estimate in estimates.items()
    }
    [ranking] = rank(models, estimates)
    return errors[ranking.best] / min(errors.values())


if __name__ == "__main__":
    print("| Choosing | Episodes | Within 10% of the best | Median | Worst |\n|---|---|---|---|---|")
    for name, choices in CHOICES.items():
        for episodes in (500, 5000):
            ratios = np.array([regret(choices, episodes, seed) for seed in range(SEEDS)])
            within = f"{np.sum(ratios <= 1.1)} of {SEEDS}"
            print(f"| {name} | {episodes:,} | {within} | {np.median(ratios):.2f}× | {ratios.max():.2f}× |", flush=True)
