"""Times configurations and stock diffusers in turn."""
