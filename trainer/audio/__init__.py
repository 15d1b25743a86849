"""From sound files to what a speech model takes."""
