"""The reduction kernel."""
