"""The one training loop and what it stands on. Nothing here knows which task it runs."""
