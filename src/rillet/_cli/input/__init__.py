"""What the user hands over: files, standard input and keys."""
