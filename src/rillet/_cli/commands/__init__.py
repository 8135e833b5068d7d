"""Each command's options and its work. `main.py` lists the commands."""
