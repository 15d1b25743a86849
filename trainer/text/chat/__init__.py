"""Conversations: the layouts of their rows, chat templates, and the tokens that are scored."""
