"""One call across its requests: retries, recovery and the seam. No socket, no clock."""
