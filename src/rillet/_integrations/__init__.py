"""Connections to things outside a call, such as a recording's file."""
