"""Events -> message -> caller: the fold, the queue and the views over it. No I/O."""
