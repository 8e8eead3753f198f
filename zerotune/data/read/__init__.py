"""From a file, a folder or a hub data set to rows."""
