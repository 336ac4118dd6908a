"""Expressions, views and buffers; the graph of primitives; and plans."""
