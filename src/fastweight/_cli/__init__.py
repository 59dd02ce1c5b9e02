"""The command line: flags in, tables out. Torch is imported only once a command runs."""
