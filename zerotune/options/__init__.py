"""The declarations of the options, section by section, and the types that they have once they are resolved."""
