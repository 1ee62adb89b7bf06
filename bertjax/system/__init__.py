"""The machine and its surroundings: files, other hosts, hardware and the command line."""
