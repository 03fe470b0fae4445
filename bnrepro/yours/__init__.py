"""Tools for a user's own model or layer."""
