"""Runs the bytefusion command from a checkout: python cli.py txt2img ..."""

from bytefusion.cli import run

if __name__ == "__main__":
    run()
