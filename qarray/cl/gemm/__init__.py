"""The exact integer product."""
