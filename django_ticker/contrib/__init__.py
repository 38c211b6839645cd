"""Optional integrations. Each module needs the package extra of the same name."""
