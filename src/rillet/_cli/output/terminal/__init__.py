"""Drawing on a terminal. Imported only when there is one."""
