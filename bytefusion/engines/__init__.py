"""Back ends: the protocol, and one module or package for each."""
