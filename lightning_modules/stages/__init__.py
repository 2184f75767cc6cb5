"""The stages of a fit. Each supplies its steps, its learning rate and its stopping rule."""
