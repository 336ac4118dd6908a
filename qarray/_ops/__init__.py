"""The public operations: argument checks and result rules."""
