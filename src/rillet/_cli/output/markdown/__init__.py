"""Markdown, rendered as it arrives. Imported only when stdout is a terminal."""
