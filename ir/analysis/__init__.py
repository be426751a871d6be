"""Facts about a module: its loop tree, iteration spaces, regions, coverage and accesses."""
