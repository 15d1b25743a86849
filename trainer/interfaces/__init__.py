"""How the core and the built-in parts know each other. Neither imports the other, and both import this."""
