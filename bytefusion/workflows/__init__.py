"""What runs pipelines."""
