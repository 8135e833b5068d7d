"""JSON schemas, for the input of tools and for parsed output."""
