"""The attention primitive."""
