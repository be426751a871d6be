"""The auto-scheduler's rules for the CPU."""
