"""The `rillet` command. It uses the public interface only."""
