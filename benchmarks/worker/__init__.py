"""The process that is measured.

Start-up time and memory are among the figures, so a module here imports a library only in the
function that needs it.
"""
