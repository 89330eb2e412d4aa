"""Statistics of real denoising runs, and the recipes that are planned from them."""
