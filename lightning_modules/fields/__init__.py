"""Models as values: expressions, systems and parameters, and the two ways to evaluate them."""
