"""Users' files: tables and arrays, read into `Trajectories` and written back with predictions."""
