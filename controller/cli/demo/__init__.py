"""The `demo` command, its story and its screen."""
