"""Normalize names, so that a name compares equal regardless of the operating system that stored it."""

import unicodedata


def normalize_nfc(text: str) -> str:
    """Compose the accents in `text`. macOS stores 'é' as two code points, and Windows as one."""
    return unicodedata.normalize("NFC", text)
