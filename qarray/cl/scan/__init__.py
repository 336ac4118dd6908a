"""The running sum."""
