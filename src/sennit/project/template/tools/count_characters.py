def count_characters(text: str) -> int:
    """Count the characters in a text."""
    return len(text)
