"""The peers. Each takes training and validation trajectories, and gives a function to forecast."""
