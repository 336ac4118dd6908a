"""The elementwise kernel."""
