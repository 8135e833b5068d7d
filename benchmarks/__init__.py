"""rillet beside the official SDK and the transport's floor. See docs/performance.md."""
