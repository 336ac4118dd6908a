"""Other projects: their files, their runtimes' integers, and their models."""
