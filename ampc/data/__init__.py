"""Arrays from users' files, as feeds and data sets."""
