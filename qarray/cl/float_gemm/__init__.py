"""The floating-point product."""
