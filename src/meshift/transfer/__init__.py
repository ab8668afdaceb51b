"""Which bytes move, and the ways to move them."""
