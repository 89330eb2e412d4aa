"""Values that describe a run, and their renderings."""
