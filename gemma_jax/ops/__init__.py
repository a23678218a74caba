"""Matrix products and attention for each backend, and the kinds of weight they take."""
