"""What is measured, and against which target: one module for each kind of table."""
