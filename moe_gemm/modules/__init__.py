"""The torch modules that users call."""
