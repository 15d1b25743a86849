"""The files in a folder or an archive that are not data."""

_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}


def is_litter(name: str) -> bool:
    """Whether this is a hidden file, or one that operating systems and editors leave in folders."""
    return name[0] == "." or name[-1] == "~" or name.lower() in _LITTER
