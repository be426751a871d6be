"""Plumbing that every layer uses: settings, locks, caches, hooks, dumps and HTML."""
