"""What the estimators are built from: lanes, traces, sums, the solve and the jackknife."""
