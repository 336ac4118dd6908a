"""How codes stand for values."""
