"""One optimizer step. Start reading at host.py."""
