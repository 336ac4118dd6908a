"""What looks at arrays and devices: reprs, `compare`, `advise`, `selftest` and `tune`."""
