"""What a fitted model tells its user: equations, summaries, bands, pictures and exports."""
