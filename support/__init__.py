"""Everything that the paper does not mention, one job a file."""
