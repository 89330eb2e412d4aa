"""Trains and scores the bundled demo model."""
