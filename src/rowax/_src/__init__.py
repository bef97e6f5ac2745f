"""The implementation. Nothing here is public; docs/architecture.md is the tour."""
