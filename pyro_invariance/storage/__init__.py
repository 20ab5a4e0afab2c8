"""Files that hold fits, and run no code when they are read."""
