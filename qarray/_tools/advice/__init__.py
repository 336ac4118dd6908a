"""Finds the smallest storages with which a function stays accurate."""

from .search import advise

__all__ = ["advise"]
