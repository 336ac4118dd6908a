"""Files: qarray's own format, and other projects' models."""
