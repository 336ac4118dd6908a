"""The sweep's families for a GPU, beside PyTorch in float16. Operands are resident, and the peer needs 50 µs or more."""

FAMILIES = ["int8_rows", "int4_rows", "batches", "prompts", "exact", "rows"]
