"""Where an estimate of named states has data, column by column: for axes, forms and probes."""

from dataclasses import dataclass

import numpy as np

from tdstream.data.named import NamedState
from tdstream.estimators.estimate import Estimate
from tdstream.features.automatic import Automatic
from tdstream.features.named import Table

MOST_LABELS_SHOWN = 1000


@dataclass
class Extent:
    """Of one label or number of the state. `labels` are the first 1,000 that the model knows, or null for a number."""

    name: str
    labels: list[str] | None
    low: float | None = None
    high: float | None = None


def extents(estimate: Estimate, named: NamedState) -> list[Extent]:
    """A number's range is the one seen; failing that, its design's; failing that, the spec's."""
    features = estimate.features
    box = np.array([(field.low, field.high) for field in named.owners], float).T
    columns = []
    if isinstance(features, Automatic):
        numbers, columns = features.inputs["numbers"], features.inputs["labels"]
        box[:, numbers["place"]] = numbers["least"], numbers["most"]
        box[:, box[0] > box[1]] = np.nan  # a column that was always missing
    elif isinstance(features, Table):
        columns = features.axes
        for axis in (axis for axis in columns if "bins" in axis):
            box[:, axis["place"]] = axis["low"], axis["high"]
    for known in filter(None, (features.bounds(), estimate.state_range)):
        box = np.where(np.isfinite(known).all(axis=0), known, box)
    designed = {column["place"]: column.get("labels") for column in columns}
    found = []
    for place, (name, field) in enumerate(zip(named.names, named.owners, strict=True)):
        if field.is_label:
            labels = (field.labels or designed.get(place) or ())[:MOST_LABELS_SHOWN]
            found.append(Extent(name, [label for label in labels if label is not None]))
        else:
            found.append(Extent(name, None, *(box[:, place].tolist() if np.isfinite(box[:, place]).all() else ())))
    return found
