"""What `clean` does. `run.py` has the order of its steps. Here a document is a list of lines, none of them blank."""
