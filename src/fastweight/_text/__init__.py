"""From paths to documents: finding files, decoding them, and noting what was left out."""
