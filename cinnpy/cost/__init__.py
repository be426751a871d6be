"""Estimates of sizes and work, and the limits of the machine. The auto-scheduler, explain and the profile use them."""
