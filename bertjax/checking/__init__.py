"""What `check` does. A module is imported only when its checks run, so a missing package skips those alone."""
