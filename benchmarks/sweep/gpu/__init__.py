"""The sweep's families for a GPU, beside PyTorch in float16. The peer needs 50 µs or more for each case."""

FAMILIES = ["int8_rows", "int4_rows", "batches", "prompts", "exact", "rows"]
