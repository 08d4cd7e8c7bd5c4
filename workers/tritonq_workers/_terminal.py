"""Text from elsewhere, made safe to print."""


def printable(text: str) -> str:
    """With escape codes and line breaks spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
