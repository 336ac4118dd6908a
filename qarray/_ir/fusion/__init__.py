"""Passes over a whole function's primitives: fusing them, and planning their memory."""
