"""Types, shapes and small integer contents, as the graph proves them."""
