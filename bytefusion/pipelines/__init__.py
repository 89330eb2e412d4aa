"""Prompt encoding, the denoising loop, and the stages that lead to them."""
