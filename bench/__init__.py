"""Weir beside its peers. `make bench` runs it; docs/reference/performance.md has the method."""
