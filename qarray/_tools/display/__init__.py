"""Looking at a tensor from the host, and its HTML. Nothing here launches a kernel or moves an array."""
