"""Other runtimes' integer arithmetic, as expressions and the host functions that make their parameters."""
