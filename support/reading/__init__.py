"""Reading data sets and clips, as people have them."""
