"""Speed is shown here, as ratios within one run. docs/performance.md has the figures."""
