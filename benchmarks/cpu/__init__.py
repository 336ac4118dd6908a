"""The groups for a CPU."""
