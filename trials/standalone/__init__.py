"""Files that are copied out and run in the user's interpreter, where nothing of ours is installed."""
