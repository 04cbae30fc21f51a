"""Reproduces published tables: `python scripts/reproduce.py [TABLE]`. See docs/reproduce.md."""

from tightfit.lab.reproduce.cli import main

if __name__ == "__main__":
    main()
