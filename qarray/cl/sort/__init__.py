"""The sorting kernel."""
